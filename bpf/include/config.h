#pragma once
#include "include/config_shared.h"
#include "include/link.h"

static __always_inline struct config *config_in(void *outer, u32 index)
{
	void *inner = array_entry(outer, index);

	return inner ? array_entry(inner, 0) : NULL;
}

/* Read once for each sample: the agent may swap map sets at any moment, and waits for samples that
 * are under way. What follows the filter uses config_of. */
static __always_inline struct config *active_config(void)
{
	return config_in(MAP(ACTIVE), 0);
}

static __always_inline struct config *config_of(u32 map_set)
{
	return config_in(MAP(CONFIGS), map_set);
}
