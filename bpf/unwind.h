/* Reading the kernel's and the user's stack into the sample, leaf first. */
#pragma once
#include "process.h"
#include "registers.h"

/* A thread may hop between stacks (signals, coroutines), so a caller's frame can lie below its
 * callee's. More hops than this are a loop in the chain. */
#define MAX_STACK_HOPS 8

static __always_inline void read_kernel_stack(struct tick *ctx, struct sample *sample)
{
	long bytes = bpf_get_stack(ctx, sample->frames, MAX_KERNEL_FRAMES * sizeof(u64), 0);
	u64 hash = 0, count;

	if (bytes <= 0) {
		sample->frames[0] = ctx->regs.ip;
		bytes = sizeof(u64);
	}
	count = (u64)bytes / sizeof(u64);
	sample->header.kernel_frames = count;
	for (u32 i = 0; i < MAX_KERNEL_FRAMES && i < count; i++) {
		hash = mix(hash, sample->frames[i]);
		OPAQUE(count);
	}
	sample->kernel_hash = hash;
}

/* User frames follow the others, so that one copy sends them all. */
static __always_inline u64 *user_frames_of(struct sample *sample)
{
	return sample->frames + (sample->header.kernel_frames & MAX_KERNEL_FRAMES) +
	       (sample->header.interpreted_words & MAX_INTERPRETED_WORDS);
}

#ifdef HAVE_BTF

/* Follows the frame pointers ourselves: bpf_get_stack stops at perf_event_max_stack frames, and
 * does not say why it stopped. */
static __always_inline void read_user_stack(struct tick *ctx, struct sample *sample)
{
	u64 *frames = user_frames_of(sample);
	u64 hash = sample->hashes[0], hops = sample->user_frames, fp, ip;
	struct registers regs;

	/* Kernel threads have no address space; the kernel's I/O workers have no user code. */
	if (!sample->header.start_stack)
		return;
	bpf_probe_read_kernel(&regs, sizeof(regs),
			      (void *)bpf_task_pt_regs(bpf_get_current_task_btf()));
	if (!regs.ip)
		return;
	ip = regs.ip;
	fp = IS_32_BIT(regs) ? 0 : regs.fp;

	for (u32 i = 0; i < MAX_USER_FRAMES; i++) {
		struct {
			u64 caller_fp, return_address;
		} frame;

		frames[i] = ip;
		sample->hashes[i + 1] = hash = mix(hash, ip);
		sample->user_frames = i + 1;
		if (!fp) {
			/* At the leaf, a zero is only a register that is used for something else. */
			sample->stop_flags = i ? STACK_REACHED_NULL : 0;
			return;
		}
		if ((fp & 7) || bpf_probe_read_user(&frame, sizeof(frame), (void *)fp))
			return;
		if (!frame.return_address) {
			sample->stop_flags = i && !frame.caller_fp ? STACK_REACHED_NULL : 0;
			return;
		}
		/* Without a branch, which would multiply the verifier's work. */
		hops += (frame.caller_fp - fp - 1) >> 63;
		if (hops > MAX_STACK_HOPS)
			return;
		if (i + 1 >= sample->depth_wanted)
			break;
		ip = CODE_ADDRESS(frame.return_address);
		fp = frame.caller_fp;
	}
	sample->stop_flags = STACK_TRUNCATED;
}

#else

/* The agent keeps the depth below perf_event_max_stack, so that one frame more shows a cut. */
static __always_inline void read_user_stack(struct tick *ctx, struct sample *sample)
{
	u64 *frames = user_frames_of(sample);
	long bytes = bpf_get_stack(ctx, frames, MAX_USER_FRAMES * sizeof(u64), BPF_F_USER_STACK);
	u64 hash = sample->hashes[0], count = bytes > 0 ? (u64)bytes / sizeof(u64) : 0;

	sample->user_frames = count;
	for (u32 i = 0; i < MAX_USER_FRAMES && i < count; i++) {
		sample->hashes[i + 1] = hash = mix(hash, frames[i]);
		OPAQUE(count);
	}
}

#endif
