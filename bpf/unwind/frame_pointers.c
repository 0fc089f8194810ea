/* Walking the user stack by its frame pointers. We follow them ourselves: bpf_get_stack stops at
 * perf_event_max_stack frames, does not say why it stopped, and hands over to no runtime. */
#include "unwind/walk.h"

#ifdef HAVE_BTF

static __always_inline bool follow_frame_pointer(struct sample *sample, struct walk *walk)
{
	u64 fp = walk->fp;
	/* At the leaf, a zero is only a register that is used for something else. */
	u32 at_null = sample->user_frames ? STACK_REACHED_NULL : STOPPED(STOP_BROKEN_CHAIN);

	add_frame(sample, walk->ip);
	if (!fp)
		return end_walk(sample, at_null);
	if ((fp & 7) || !READ_USER(&walk->fp, 16, fp))
		return end_walk(sample, STOPPED(STOP_BROKEN_CHAIN));
	if (!walk->ip)
		return end_walk(sample, walk->fp ? STOPPED(STOP_BROKEN_CHAIN) : at_null);
	walk->ip = CODE_ADDRESS(walk->ip);
	walk->cfa = fp + 16;
	walk->after_call = 1;
	walk->hops += (walk->fp - fp - 1) >> 63;
	return finish_step(sample, walk, STOP_BROKEN_CHAIN);
}

int walk_frame_pointers(void)
{
	struct sample *sample = sample_in_progress();

	if (!sample)
		return false;
#pragma nounroll
	for (u32 i = 0; i < STEPS_PER_CALL; i++) {
		AFRESH(sample);
		if (!follow_frame_pointer(sample, &sample->walk))
			return false;
		if (find_owner(&sample->walk))
			break;
	}
	return true;
}

#endif
