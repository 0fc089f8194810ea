#pragma once
#include "include/link.h"
#include "include/sample_shared.h"

static __always_inline struct sample *sample_in_progress(void)
{
	return array_entry(MAP(SAMPLE), 0);
}

static __always_inline u64 mix(u64 hash, u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15ULL;
	return hash ^ (hash >> 32);
}

/* The time since the last lap. */
static __always_inline u64 lap_ns(struct sample *sample)
{
	u64 from_ns = sample->mark_ns;

	sample->mark_ns = bpf_ktime_get_ns();
	return sample->mark_ns - from_ns;
}
