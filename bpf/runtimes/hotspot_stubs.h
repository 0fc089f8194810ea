/* Leaving code that is no Java method: the JVM's stubs, adapters and intrinsics.
 *
 * Most set up a frame pointer, some have a frame of a stated size, and some have none. Few say
 * which. So several ways are tried, the surest first. */
#pragma once
#include "runtimes/hotspot_ahead.h"
#include "runtimes/hotspot_blobs.h"

#define MOST_SEARCHED_WORDS 160
#define MOST_STUB_FRAME_BYTES 4096
/* movabs $target, %r10; call *%r10 */
#define CALL_FAR_BYTES 13
#define LOADS_R10 0xba49
#define CALLS_R10 0xd2ff41

/* Whether `word` follows a call into the blob in hand. */
static __always_inline int is_called_from(struct sample *sample, struct hotspot_walk *java)
{
	u64 last;

	if (!is_generated(java, java->word))
		return false;
	last = user_u64(java->word - 8);
	if (last >> 40 == CALLS_R10 && (u16)user_u64(java->word - CALL_FAR_BYTES) == LOADS_R10)
		return is_in_blob(java, user_u64(java->word - CALL_FAR_BYTES + 2));
	return (u8)(last >> 24) == CALL_NEAR && is_in_blob(java, java->word + ((s64)last >> 32));
}

/* For an intrinsic that is too long to read through, and has put rbp to another use. */
static __always_inline int search_stack(struct sample *sample, struct hotspot_walk *java)
{
	java->cursor = sample->walk.sp;
	java->has_passed_code = false;
#pragma nounroll
	for (u32 i = 0; i < MOST_SEARCHED_WORDS && java->cursor != sample->walk.fp; i++) {
		java->word = user_u64(java->cursor);
		java->cursor += 8;
		java->has_passed_code |= is_generated(java, java->word);
		if (CALL(hotspot_is_called_from))
			return true;
		BARRIER();
	}
	java->has_passed_code |= java->cursor != sample->walk.fp;
	return false;
}

static __always_inline bool take_frame_pointer(struct walk *walk, struct hotspot_walk *java)
{
	if (walk->fp - walk->sp > MOST_STUB_FRAME_BYTES)
		return false;
	take_frame_below(walk, java, walk->fp + 16);
	return java->word = java->caller.ip;
}

/* Tries the ways that need no look at the stub's instructions. */
static __always_inline int leave_framed_stub(struct sample *sample, struct hotspot_walk *java)
{
	struct walk *walk = &sample->walk;

	if (java->pc == java->vm.call_stub_return) {
		take_frame_below(walk, java, walk->fp + 16);
		return walk->fp - walk->sp < MOST_FRAME_BYTES && java->caller.ip;
	}
	if (take_frame_pointer(walk, java) && CALL(hotspot_is_called_from))
		return true;
	BARRIER();
	if (!walk->after_call || frame_bytes_of(java) <= 0)
		return false;
	take_frame_below(walk, java, walk->sp + frame_bytes_of(java));
	return is_generated(java, java->caller.ip);
}

/* Otherwise the frame pointer may be that of a frame further out, whose callees would be lost. */
static __always_inline int leave_by_frame_pointer(struct sample *sample, struct hotspot_walk *java)
{
	struct walk *walk = &sample->walk;

	if (java->has_passed_code && (s64)(walk->fp - walk->sp) > frame_bytes_of(java))
		return false;
	return take_frame_pointer(walk, java);
}

/* Says whether that has shown the caller. The JVM's own code calls some stubs too, and gets a plain
 * return from them. */
static __always_inline bool read_through_stub(struct walk *walk, struct hotspot_walk *java)
{
	java->ahead.outcome = CALL(hotspot_read_ahead);
	if (java->ahead.outcome == SAW_NOTHING || !java->caller.ip)
		return false;
	return is_generated(java, java->caller.ip) || java->ahead.outcome == SAW_ENTRY ||
	       walk->ahead.instruction.opcode == RETURN;
}

/* Says whether it has found the caller. */
static __always_inline bool leave_stub(struct sample *sample, struct hotspot_walk *java)
{
	frame_pointer_of(&sample->walk);
	if (CALL(hotspot_leave_framed_stub))
		return true;
	aim(java, blob_of(java), BLOB(u32, java, blob_size), 0);
	/* In code that was written by hand, a branch mostly skips a long and rare path. */
	java->ahead.takes_branches = true;
	if (read_through_stub(&sample->walk, java))
		return true;
	java->ahead.takes_branches = false;
	if (read_through_stub(&sample->walk, java))
		return true;
	if (!CALL(hotspot_search_stack))
		return CALL(hotspot_leave_by_frame_pointer);
	take_frame_below(&sample->walk, java, java->cursor);
	return true;
}
