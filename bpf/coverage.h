/* Which policies' targets include the running task, whatever their timers. From that the agent
 * decides which one of them exports it: see pipeline/overlap.py. */
#pragma once
#include "filter.h"

/* Returns what the stack's id must be salted with, so that one id never stands for two answers. */
static __always_inline u64 note_coverage(struct config *config, struct sample *sample)
{
	u64 cgroup_id;
	u32 policies = 0;

	if (config->contenders)
		policies = wanted_by(config, config->contenders, &cgroup_id);
	/* A lone policy has nobody to give way to, and its stacks keep their ids as others come. */
	if (!(policies & (policies - 1))) {
		sample->header.covered_by = 0;
		return 0;
	}
	sample->header.covered_by = policies;
	return mix(config->lineup, policies);
}
