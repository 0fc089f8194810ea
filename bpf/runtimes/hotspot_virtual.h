/* The frames of a virtual thread, from Java 21.
 *
 * One runs above an entry, which is a frame on its carrier's stack. When it resumes, only its
 * innermost frames are copied back there. The last of those returns to a barrier, and the rest wait
 * in the Java heap, in a list of chunks. Those are laid out as a stack is, but with distances in
 * the place of pointers into it. */
#pragma once
#include "runtimes/hotspot_blobs.h"
#include "runtimes/hotspot_interpreted.h"

/* In an entry: the one that it is nested in, which for a virtual thread is none, and its object. */
#define ENTRY_PARENT 8
#define ENTRY_CONTINUATION 16
#define ENTRY_ALIGNMENT 16
/* Enough to pass over the room that is made for copying back a few hundred frames. */
#define MOST_SEARCHED_ENTRIES 2048
#define MOST_EMPTY_CHUNKS 2
/* ZGC shifts an address to just above whichever of these bits it has set. */
#define FIRST_COLOR_BIT 12

static __always_inline u32 user_u32(u64 address)
{
	u32 value = 0;

	(void)READ_USER(&value, sizeof(value), address);
	return value;
}

/* Reads a reference in the Java heap. */
static __always_inline u64 object_at(struct hotspot_continuations *layout, u64 at)
{
	u64 word = user_u64(at), color = word >> FIRST_COLOR_BIT;

	if (layout->is_compressed)
		return (u32)word ? layout->heap_base + ((u64)(u32)word << (layout->heap_shift & 7)) : 0;
	if (!layout->is_colored)
		return word;
	return word >> (FIRST_COLOR_BIT + (color & 1 ? 1 : color & 2 ? 2 : color & 4 ? 3 : 4));
}

/* Whether the entry is at `cursor`. Sets `chunk` to the first of its list. */
static __always_inline int is_at_entry(struct sample *sample, struct hotspot_walk *java)
{
	struct hotspot_continuations *layout = &java->vm.continuations;
	u64 continuation;

	if (stack_word(&sample->walk, java->cursor + ENTRY_PARENT) ||
	    !is_generated(java, user_u64(java->cursor + java->entry_bytes - 8)))
		return false;
	if (java->caller.ip == java->entry_return && java->cursor == java->caller.sp)
		return true;
	continuation = user_u64(java->cursor + ENTRY_CONTINUATION);
	java->chunk = object_at(layout, continuation + layout->tail);
	return java->chunk && object_at(layout, java->chunk + layout->chunk_continuation) == continuation;
}

/* Arguments lie between it and the caller's stack pointer, and frames while they are copied back. */
static __always_inline int find_entry_frame(struct sample *sample, struct hotspot_walk *java)
{
	u64 blob = user_u64(java->vm.continuations.entry_blob_at);

	java->entry_bytes = 8ULL * user_u32(blob - java->vm.block_bytes + java->vm.blob_frame_size);
	java->cursor = (java->caller.sp + ENTRY_ALIGNMENT - 1) & -ENTRY_ALIGNMENT;
#pragma nounroll
	for (u32 i = 0; i < MOST_SEARCHED_ENTRIES; i++) {
		java->entry = java->cursor;
		if (CALL(hotspot_is_at_entry))
			return true;
		java->cursor += ENTRY_ALIGNMENT;
		BARRIER();
	}
	return false;
}

static __always_inline bool go_to_entry(struct hotspot_walk *java)
{
	java->caller = (struct hotspot_caller){java->entry_return, java->entry,
					       java->entry + java->entry_bytes - 16};
	java->chunk_end = 0;
	return true;
}

/* Goes on in `chunk` or the next that has frames, and else at the entry. */
static __always_inline int enter_chunk(struct sample *sample, struct hotspot_walk *java)
{
	struct hotspot_continuations *layout = &java->vm.continuations;

#pragma nounroll
	for (u32 i = 0; i <= MOST_EMPTY_CHUNKS; i++) {
		u64 chunk = java->chunk, top, bottom, sp;

		if (!chunk)
			return go_to_entry(java);
		java->chunk = object_at(layout, chunk + layout->chunk_parent);
		top = user_u32(chunk + layout->chunk_sp);
		bottom = user_u32(chunk + layout->chunk_bottom);
		if (top < bottom) {
			sp = chunk + layout->chunk_stack + 8 * top;
			java->chunk_end = chunk + layout->chunk_stack + 8 * bottom;
			java->caller = (struct hotspot_caller){user_u64(chunk + layout->chunk_pc), sp,
							       sp - 16 + 8 * user_u64(sp - 16)};
			java->after_java = sample->user_frames + 1;
			/* While a thread is being put away, its frames are in both places. */
			return is_generated(java, java->caller.ip) && java->caller.ip != java->first_return;
		}
		BARRIER();
	}
	return false;
}

static __always_inline bool is_end_of_frames(struct hotspot_walk *java)
{
	return java->caller.ip == java->vm.continuations.return_barrier ||
	       java->caller.ip == java->entry_return;
}

/* Takes the caller as it would be on a stack. */
static __always_inline bool step_in_chunk(struct walk *walk, struct hotspot_walk *java)
{
	u64 link_at = java->caller.sp - 16;

	if (is_interpreter(java, walk->ip)) {
		link_at = walk->fp;
		java->caller.sp = walk->fp + 8 * java->caller.sp;
	}
	java->caller.fp = link_at + 8 * java->caller.fp;
	if (is_generated(java, java->caller.ip) && !is_end_of_frames(java) &&
	    java->caller.sp < java->chunk_end)
		return true;
	return java->chunk_end - link_at < MOST_ARGUMENT_BYTES && CALL(hotspot_enter_chunk);
}

/* After each frame in a JVM that has had a virtual thread. Says whether there is a caller. */
static __always_inline bool follow_virtual_thread(struct sample *sample, struct hotspot_walk *java,
						  bool has_caller)
{
	u64 barrier = java->vm.continuations.return_barrier;

	if (java->chunk_end)
		return step_in_chunk(&sample->walk, java);
	/* The stubs that copy frames back leave no trace of their caller. */
	if (!is_interpreter(java, java->pc) && is_in_blob(java, barrier)) {
		java->caller = (struct hotspot_caller){barrier, sample->walk.sp};
		return CALL(hotspot_find_entry_frame) && go_to_entry(java);
	}
	if (sample->walk.is_first_turn && !is_interpreter(java, java->pc) &&
	    java->record.kind == HOTSPOT_AT_OTHER_CALL)
		java->first_return = java->caller.ip;
	if (!has_caller || !is_end_of_frames(java))
		return has_caller;
	if (!CALL(hotspot_find_entry_frame))
		return false;
	if (java->caller.ip != barrier)
		return go_to_entry(java);
	/* By the time of a late walk, the chunks have other frames. */
	return !sample->walk.has_moved_on && CALL(hotspot_enter_chunk);
}
