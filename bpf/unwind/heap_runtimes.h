/* When to call the runtimes whose frames are in the heap: see handover.h.
 *
 * Each finds its processes by itself. One that has found a process is called at each of its samples.
 * The others take a look at the first samples after each announcement, and after those at one in so
 * many: an interpreter may start at any time, or in only one of the threads. */
#pragma once
#include "unwind/walk.h"

/* Many looks for as long as the agent may need to inspect the process, and at least a few. */
#define MAX_EAGER_LOOKS 256
#define MIN_EAGER_LOOKS 16
#define EAGER_NS 10000000000ULL
#define SAMPLES_PER_LATER_LOOK 64

/* A bit for each tag. The clock picks the later looks, since CPUs would fight over a counter. */
static __always_inline u32 heap_runtimes_due(struct sample *sample)
{
	bool is_new = sample->filtered_at_ns - sample->header.announced_ns < EAGER_NS;

	if (IS_LATE || sample->search.looks < (is_new ? MAX_EAGER_LOOKS : MIN_EAGER_LOOKS) ||
	    (sample->announce | sample->has_changed) ||
	    !(mix(0, sample->filtered_at_ns) % SAMPLES_PER_LATER_LOOK))
		return -1;
	return sample->search.found;
}
