/* How a collector gets its stacks. It has two programs, with the sample's one tail call between:
 *
 * - one on its hook asks filter.h who wants the event, and ends in go_to_record;
 * - NAME_record calls begin_sample, then next_policy while has_next_policy, and records each stack.
 *
 * The second is linked anew whenever the node gets another runtime, while the first stays on its
 * hook. If the kernel refuses the tail call, the event has no outcome, and the agent finds that in
 * the ledger's balance. */
#pragma once
#include "include/config.h"
#include "unwind/walk.h"

static __always_inline void go_to_record(void *ctx)
{
	((long (*)(void *, void *, u32))BPF_FUNC_tail_call)(ctx, MAP(RECORDER), 0);
}

static __always_inline u64 frames_in(long bytes)
{
	return bytes > 0 ? (u64)bytes / sizeof(u64) : 0;
}

/* Has all that takes `ctx`, which a function cannot be given. */
static __always_inline void begin_sample(void *ctx, struct config *config, struct sample *sample)
{
	CALL(note_task);
	if ((sample->header.policies & config->with_kernel_stacks) && sample->is_in_kernel) {
		sample->header.kernel_frames =
			frames_in(bpf_get_stack(ctx, sample->frames, MAX_KERNEL_FRAMES * sizeof(u64), 0));
		CALL(hash_kernel_stack);
	}
#ifndef HAVE_BTF
	/* The agent keeps the depth below perf_event_max_stack, so that one frame more shows a cut. */
	sample->user_frames = frames_in(bpf_get_stack(ctx, user_frames_of(sample),
						      MAX_USER_FRAMES * sizeof(u64), BPF_F_USER_STACK));
#endif
	BARRIER();
}

static __always_inline bool has_next_policy(struct sample *sample)
{
	return sample->served | sample->waiting;
}

/* Returns its index. The sample's header is then that of its stack. */
static __always_inline u32 next_policy(void)
{
	return CALL(cut_for_next_policy) & (MAX_POLICIES - 1);
}

/* The time that the policy would have taken alone. Call once its stack has been recorded. */
static __always_inline u64 policy_time_ns(struct sample *sample)
{
	return sample->share_ns + lap_ns(sample);
}
