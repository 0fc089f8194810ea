/* What the walkers of native frames have in common. Each is a function that takes a few steps, up
 * to a frame that a runtime owns, and says whether the walk goes on, as do the steps. */
#pragma once
#include "include/memory.h"
#include "include/registers.h"
#include "include/sample.h"
#include "include/verifier.h"

/* More would make loading slower, and fewer would make a sample dearer. */
#define STEPS_PER_CALL 8
/* A thread may hop between stacks (signals, coroutines), so a caller's frame can lie below its
 * callee's. More hops than this are a loop in the chain. */
#define MAX_STACK_HOPS 8

#define STOPPED(cause) ((cause) << STACK_STOP_SHIFT)
#define REGISTERS(walk) ((struct registers *)(walk)->registers)

static __always_inline u64 *user_frames_of(struct sample *sample)
{
	return sample->frames + (sample->header.kernel_frames & MAX_KERNEL_FRAMES);
}

static __always_inline void add_frame(struct sample *sample, u64 address)
{
	u64 at = sample->user_frames % MAX_USER_FRAMES;

	user_frames_of(sample)[at] = address;
	sample->hashes[at + 1] = mix(sample->hashes[at], address);
	sample->user_frames = at + 1;
}

static __always_inline bool end_walk(struct sample *sample, u32 flags)
{
	sample->stop_flags = sample->by_tables | flags;
	return false;
}

/* Sets the walk's owner to the tag of the runtime that owns its frame, or to zero. */
static __always_inline u32 find_owner(struct walk *walk)
{
	struct code_range *range = walk->owners.ranges;

	for (u32 i = 0; i < MAX_CODE_RANGES && range[i].length; i++) {
		if (walk->ip - walk->after_call - range[i].start < range[i].length)
			return walk->owner = range[i].runtime;
	}
	return walk->owner = 0;
}

static __always_inline void load_frame_pointer(struct walk *walk)
{
	/* It reads as zero if it fails. */
	(void)READ_USER(&walk->fp, sizeof(walk->fp), walk->fp_at);
	walk->fp_at = 0;
}

/* Moves to the caller's frame. `cause` is the STOP for a walk that goes round in circles. */
static __always_inline bool finish_step(struct sample *sample, struct walk *walk, u32 cause)
{
	walk->sp = walk->cfa;
	if (walk->hops > MAX_STACK_HOPS)
		return end_walk(sample, STOPPED(cause));
	if (sample->user_frames >= sample->depth_wanted)
		return end_walk(sample, STACK_TRUNCATED);
	return true;
}

/* What offer_to_runtime says. */
enum { UNWIND_NATIVELY, WAS_UNWOUND, HAS_ENDED };
