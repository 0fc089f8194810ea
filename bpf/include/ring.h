#pragma once
#include "include/link.h"
#include "include/records_shared.h"

static __always_inline void *ring_of(u32 map_set)
{
	return array_entry(MAP(RINGS), map_set);
}

/* Waking the agent costs more than a sample does, so that is kept for a process to be read and for
 * a ring that is a quarter full. */
static __always_inline u64 waking_for(void *ring, bool is_urgent)
{
	if (is_urgent ||
	    bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) > bpf_ringbuf_query(ring, BPF_RB_RING_SIZE) / 4)
		return BPF_RB_FORCE_WAKEUP;
	return BPF_RB_NO_WAKEUP;
}

/* Wakes the agent with a record, and says whether there was room. */
static __always_inline bool notify(u32 map_set, void *record, u32 bytes)
{
	void *ring = ring_of(map_set);

	return ring && !bpf_ringbuf_output(ring, record, bytes, BPF_RB_FORCE_WAKEUP);
}
