/* The program that finishes a kept stack. The agent runs it in its own task, having filled in the
 * sample. It is linked from the same walkers and runtimes as a tick, but what they read of the
 * process comes from the agent's copy: see READ_USER. */
#include "unwind/walk.h"

#ifdef HAVE_BTF

int late_walk(void)
{
	return CALL(read_user_stack);
}

int late_find_copy(void)
{
	struct kept_memory *kept = VALUE(KEPT_MEMORY);
	u64 from = kept->read.address, bytes = kept->read.bytes, at = 0, distance;
	struct kept_span *span;

#pragma unroll
	for (u32 half = MAX_KEPT_SPANS / 2; half; half /= 2) {
		at += half * (at_most(kept->spans[at + half].start, from) &
			      at_most(at + half + 1, kept->span_count));
		OPAQUE(at);
		at &= MAX_KEPT_SPANS - half;
	}
	span = &kept->spans[at];
	distance = from - span->start;
	if (kept->span_count && distance < span->bytes && bytes <= span->bytes - distance) {
		kept->copy = span->copy + distance;
		return 0;
	}
	kept->copy = 0;
	at = kept->missed_count;
	OPAQUE(at);
	if (at < MAX_MISSED_READS) {
		kept->missed[at] = kept->read;
		kept->missed_count = at + 1;
	}
	return 0;
}

#endif
