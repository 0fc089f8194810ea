/* The plan in force, as the programs read it.
 *
 * Everything that a sample reads or counts exists twice, as map sets 0 and 1. The programs use one
 * while the agent reads and rewrites the other. */
#pragma once

#define MAX_POLICIES 32
/* For collectors' own settings. Each names its indexes in its header, and takes the next free. */
#define OWN_POLICY_WORDS 4
#define OWN_POLICY_SETS 3

/* A set of policies is a bit mask of their indexes in struct config. */
struct timer_config {
	u64 period_ns;
	u32 policies;
	u32 unused;
};

struct policy_config {
	u32 stack_depth;
	u32 max_stacks;
	/* In Stream mode, where its buffers start in the array of them; there is one for each CPU. */
	u32 first_buffer;
	/* The agent is woken when this many stacks are held. Zeroed once it has been; zero is never. */
	u32 wake_at;
	/* Distinct stacks counted on this map set. */
	u64 held;
	u64 own[OWN_POLICY_WORDS];
	/* Stays the same from plan to plan, which its index does not. */
	u64 id;
};

struct config {
	u32 map_set;
	/* The policies in Stream mode. */
	u32 with_stream;
	/* Salts every stack id. A new seed makes the kernel send each stack afresh. */
	u64 seed;
	/* Nothing outside this cgroup is sampled. Zero: the whole machine. */
	u64 root_cgroup;
	/* Policies that target everything, that name cgroups, that name PIDs, and that want kernel
	 * frames. */
	u32 with_all;
	u32 with_cgroups;
	u32 with_pids;
	u32 with_kernel_stacks;
	/* Policies that unwind by table, and those of them that stop at a frame that has no row. */
	u32 with_tables;
	u32 with_tables_only;
	/* The policies that take a kind of profile. Those that take OnCPU are in the timers. */
	u32 own[OWN_POLICY_SETS];
	/* Differs from each swap to the next. */
	u32 epoch;
	/* All policies, where one exports and there are several; and a hash of which has which bit. */
	u64 contenders;
	u64 lineup;
	struct timer_config timers[MAX_POLICIES];
	struct policy_config policies[MAX_POLICIES];
};
