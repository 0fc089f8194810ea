/* What the walkers of native frames have in common. Each is a function that takes a few steps, up
 * to a frame that a runtime owns, and says whether the walk goes on, as do the steps. */
#pragma once
#include "include/memory.h"
#include "include/registers.h"
#include "include/sample.h"
#include "include/verifier.h"

/* A thread may hop between stacks (signals, coroutines), so a caller's frame can lie below its
 * callee's. More hops than this are a loop in the chain. */
#define MAX_STACK_HOPS 8

#define NO_BLOCK 1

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

/* From here on, a guess only serves to find the other binaries and stacks that will be needed. */
static __always_inline void note_lack(struct sample *sample, struct walk *walk)
{
	if (walk->lacks_table)
		return;
	walk->lacks_table = 1;
	walk->lacked_file = walk->mapping.file;
	walk->frames_at_lack = sample->user_frames;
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

/* Reads one or two words. The helper costs more than all else in a step, and frames are small, so
 * it is asked for a whole block. A block lies in one page, and so fails only if the words would. */
static __always_inline bool read_stack(struct walk *walk, u64 *to, u32 words, u64 from)
{
	u64 at = from / 8 % STACK_BLOCK_WORDS, block = from - 8 * at;

	if ((from & 7) || at + words > STACK_BLOCK_WORDS)
		return READ_USER(to, 8 * words, from);
	if (block != walk->block_at && !READ_USER(walk->block, sizeof(walk->block), block)) {
		walk->block_at = NO_BLOCK;
		return false;
	}
	walk->block_at = block;
	for (u32 i = 0; i < words; i++)
		to[i] = walk->block[(at + i) % STACK_BLOCK_WORDS];
	return true;
}

/* The table unwinder reads a saved one only when it is needed. It is zero if that fails. */
static __always_inline u64 frame_pointer_of(struct walk *walk)
{
	if (walk->fp_at)
		(void)READ_USER(&walk->fp, sizeof(walk->fp), walk->fp_at);
	walk->fp_at = 0;
	return walk->fp;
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
