/* Which policies want a task. This runs before any stack is read. */
#pragma once
#include "collectors/filter_shared.h"
#include "include/config.h"
#include "include/task.h"

#define MAX_CGROUP_LEVELS 64

static __always_inline struct filter_value *filter_entry(u32 map_set, u32 kind, u64 id, u64 start)
{
	struct filter_key key = {.map_set = map_set, .kind = kind, .id = id, .start = start};

	return bpf_map_lookup_elem(MAP(FILTERS), &key);
}

/* A container may make any number of cgroups of its own, which come and go unseen by the agent.
 * So its samples carry the container's id. `level` is zero outside a pod. */
static __always_inline u64 container_or_own_cgroup(u64 task, u32 level)
{
	u64 id = level ? ancestor_id_of(task, level) : 0;

	return id ? id : cgroup_id_of(task);
}

/* Sets `cgroup_id` where some policy does. */
static __always_inline u32 wanting(u64 task, struct config *config, u32 candidates, u64 *cgroup_id)
{
	u32 include = config->with_all, exclude = 0, held = 0, guard = 0, container_level = 0;
	u64 awaited_root = config->root_cgroup, newest_child = 0;
	struct filter_value *entry;

	if (awaited_root || (candidates & config->with_cgroups)) {
		for (int level = 0; level < MAX_CGROUP_LEVELS; level++) {
			u64 id = ancestor_id_of(task, level);

			if (!id)
				break;
			if (id == awaited_root)
				awaited_root = 0;
			if (awaited_root)
				continue;
			/* Where id > newest_child, without a branch for the verifier to follow. */
			exclude |= guard * ((newest_child - id) >> 63);
			guard = 0;
			entry = filter_entry(config->map_set, FILTER_CGROUP, id, 0);
			if (entry) {
				include |= entry->include;
				exclude |= entry->exclude;
				held = (held | entry->hold) & ~entry->release;
				guard = entry->guard;
				newest_child = entry->newest_child;
				container_level += (level + 2 - container_level) * entry->has_pods;
			}
		}
		if (awaited_root)
			return 0;
	}
	if (candidates & config->with_pids) {
		entry = filter_entry(config->map_set, FILTER_PID, pid_of(task),
				     start_ns_of(task) / CLOCK_TICK_NS);
		if (entry)
			include |= entry->include;
	}
	candidates &= include & ~exclude & ~held;
	if (candidates)
		*cgroup_id = container_or_own_cgroup(task, container_level);
	return candidates;
}

#define wanted_by(config, candidates, cgroup_id) wanting(RUNNING, config, candidates, cgroup_id)
