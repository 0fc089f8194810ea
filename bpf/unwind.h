/* Reading the kernel's and the user's stack into the sample, leaf first. */
#pragma once
#include "process.h"
#include "registers.h"

/* A thread may hop between stacks (signals, coroutines), so a caller's frame can lie below its
 * callee's. More hops than this are a loop in the chain. */
#define MAX_STACK_HOPS 8

#define STOPPED(cause) ((cause) << STACK_STOP_SHIFT)

static __always_inline void read_kernel_stack(struct tick *ctx, struct sample *sample)
{
	long bytes = bpf_get_stack(ctx, sample->frames, MAX_KERNEL_FRAMES * sizeof(u64), 0);
	u64 hash = 0, count;

	if (bytes <= 0) {
		sample->frames[0] = sample->kernel_ip;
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

/* Says whether the task has a user stack. Kernel threads and exiting tasks have no address space,
 * and the kernel's I/O workers no user code. In an exec, the registers are the old program's
 * until the new one has been loaded. Such a sample lacks nothing. */
static __always_inline bool read_user_registers(struct tick *ctx, struct sample *sample,
						struct registers *regs)
{
	sample->stop_flags = STACK_REACHED_NULL;
	if (!sample->header.start_stack)
		return false;
	bpf_probe_read_kernel(regs, sizeof(*regs),
			      (void *)bpf_task_pt_regs(bpf_get_current_task_btf()));
	if (sample->is_in_kernel &&
	    !read_u64(read_u64(bpf_get_current_task() + TASK_MM) + MM_END_CODE))
		return false;
	return regs->ip;
}

/* Follows them ourselves: bpf_get_stack stops at perf_event_max_stack frames, and does not say why
 * it stopped. */
static __always_inline void follow_frame_pointers(struct tick *ctx, struct sample *sample)
{
	u64 *frames = user_frames_of(sample);
	u64 hash = sample->hashes[0], hops = sample->user_frames, fp, ip;
	struct registers regs;

	if (!read_user_registers(ctx, sample, &regs))
		return;
	sample->stop_flags = STOPPED(STOP_BROKEN_CHAIN);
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
			if (i)
				sample->stop_flags = STACK_REACHED_NULL;
			return;
		}
		if ((fp & 7) || bpf_probe_read_user(&frame, sizeof(frame), (void *)fp))
			return;
		if (!frame.return_address) {
			if (i && !frame.caller_fp)
				sample->stop_flags = STACK_REACHED_NULL;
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
static __always_inline void follow_frame_pointers(struct tick *ctx, struct sample *sample)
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
