/* The entries of the map of targets. */
#pragma once

#define FILTER_CGROUP 0
#define FILTER_PID 1
/* Finds a policy by its id. The value's `include` is its index. */
#define FILTER_POLICY 2

/* For a PID, `start` is its start time in clock ticks, so that a reused PID does not match. */
struct filter_key {
	u32 map_set;
	u32 kind;
	u64 id;
	u64 start;
};

struct filter_value {
	u32 include;
	u32 exclude;
	/* Below a cgroup that holds a policy, it samples only where a cgroup releases it. */
	u32 hold;
	u32 release;
	/* These policies sample no child of the cgroup whose id is above `newest_child`. */
	u32 guard;
	/* One where the cgroup's children are pods. */
	u32 has_pods;
	u64 newest_child;
};
