/* When to call the runtimes whose frames are in the heap: see handover.h.
 *
 * Each finds its processes by itself. One that has found a process is called at each of its samples.
 * The others take a look at every sample while the process is new or has just mapped more code, and
 * after that at one in so many: an interpreter may start at any time, or in only one of the threads. */
#pragma once
#include "unwind/walk.h"

#define EAGER_LOOKS 256
#define SAMPLES_PER_LATER_LOOK 16

/* A bit for each tag. The clock picks the later looks, since CPUs would fight over a counter. */
static __always_inline u32 heap_runtimes_due(struct sample *sample)
{
	if (IS_LATE || sample->search.looks < EAGER_LOOKS || (sample->announce | sample->has_changed) ||
	    !(mix(0, sample->filtered_at_ns) % SAMPLES_PER_LATER_LOOK))
		return -1;
	return sample->search.found;
}
