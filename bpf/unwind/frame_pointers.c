/* Walking the user stack by its frame pointers. We follow them ourselves: bpf_get_stack stops at
 * perf_event_max_stack frames, does not say why it stopped, and hands over to no runtime. */
#include "unwind/walk.h"

#ifdef HAVE_BTF

#define POINTERS_PER_CALL 32

int walk_frame_pointers(void)
{
	struct sample *sample = sample_in_progress();
	struct walk *walk;

	if (!sample)
		return false;
#pragma nounroll
	for (u32 i = 0; i < POINTERS_PER_CALL; i++) {
		u64 fp;

		AFRESH(sample);
		walk = &sample->walk;
		fp = walk->fp;
		add_frame(sample, walk->ip);
		if (fp && ((fp & 7) || !read_stack(walk, &walk->fp, 2, fp)))
			return end_walk(sample, STOPPED(STOP_BROKEN_CHAIN));
		if (!fp || !walk->ip) {
			/* Otherwise the agent looks whether the last frame is an entry. */
			bool is_null = FP_IS_RESERVED && sample->user_frames > 1 && !walk->fp;

			return end_walk(sample, is_null ? STACK_REACHED_NULL : STOPPED(STOP_BROKEN_CHAIN));
		}
		walk->ip = CODE_ADDRESS(walk->ip);
		walk->cfa = fp + 16;
		walk->after_call = 1;
		walk->hops += (walk->fp - fp - 1) >> 63;
		if (!finish_step(sample, walk, STOP_BROKEN_CHAIN))
			return false;
		if (walk->has_runtimes && find_owner(walk))
			break;
	}
	return true;
}

#endif
