/* Leaving code that is no Java method: the JVM's stubs, adapters and intrinsics.
 *
 * Most set up a frame pointer, some have a frame of a stated size, and some have none. Few say
 * which. So several ways are tried, the surest first. */
#pragma once
#include "runtimes/hotspot_ahead.h"
#include "runtimes/hotspot_blobs.h"

#define MOST_SEARCHED_WORDS 160
#define MOST_STUB_FRAME_BYTES 4096
#define CALL_NEAR 0xe8
/* movabs $target, %r10; call *%r10 */
#define CALL_FAR_BYTES 13
#define LOADS_R10 0xba49
#define CALLS_R10 0xd2ff41

/* Whether `word` follows a call into the blob in hand. */
int hotspot_is_called_from(void)
{
	struct hotspot_walk *java = java_in_progress();
	u64 last;

	if (!java || !is_generated(java, java->word))
		return false;
	last = user_u64(java->word - 8);
	if (last >> 40 == CALLS_R10 && (u16)user_u64(java->word - CALL_FAR_BYTES) == LOADS_R10)
		return is_in_blob(java, user_u64(java->word - CALL_FAR_BYTES + 2));
	return (u8)(last >> 24) == CALL_NEAR && is_in_blob(java, java->word + ((s64)last >> 32));
}

/* For an intrinsic that is too long to read through, and has put rbp to another use. */
int hotspot_search_stack(void)
{
	struct sample *sample = sample_in_progress();
	struct hotspot_walk *java = java_in_progress();

	if (!sample || !java)
		return false;
	java->cursor = sample->walk.sp;
#pragma nounroll
	for (u32 i = 0; i < MOST_SEARCHED_WORDS && java->cursor != sample->walk.fp; i++) {
		java->word = user_u64(java->cursor);
		java->cursor += 8;
		if (CALL(hotspot_is_called_from))
			return true;
		BARRIER();
	}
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
int hotspot_leave_framed_stub(void)
{
	struct sample *sample = sample_in_progress();
	struct hotspot_walk *java = java_in_progress();
	struct walk *walk;

	if (!sample || !java)
		return false;
	walk = &sample->walk;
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

/* The frame pointer may be that of an interpreted method further out, whose callees would be lost. */
int hotspot_leave_by_frame_pointer(void)
{
	struct sample *sample = sample_in_progress();
	struct hotspot_walk *java = java_in_progress();
	struct walk *walk;

	if (!sample || !java)
		return false;
	walk = &sample->walk;
	if (walk->fp - walk->sp > java->vm.frame_bytecode &&
	    stack_word(walk, walk->fp - 8) - walk->fp - 1 < MOST_STUB_FRAME_BYTES &&
	    is_generated(java, stack_word(walk, walk->fp + 8)))
		return false;
	BARRIER();
	return take_frame_pointer(walk, java);
}

/* The JVM's own code calls some stubs too, and gets a plain return from them. */
static __always_inline bool may_be_caller(struct walk *walk, struct hotspot_walk *java)
{
	return is_generated(java, java->caller.ip) ||
	       (walk->ahead.instruction.opcode == 0xc3 || java->ahead.outcome == SAW_ENTRY);
}

/* Says whether it has found the caller. */
static __always_inline bool leave_stub(struct sample *sample, struct hotspot_walk *java)
{
	frame_pointer_of(&sample->walk);
	if (CALL(hotspot_leave_framed_stub))
		return true;
	java->ahead.start = blob_of(java);
	java->ahead.bytes = BLOB(u32, java, blob_size);
	java->ahead.frame_bytes = java->ahead.is_interpreter = 0;
	java->ahead.outcome = CALL(hotspot_read_ahead);
	if (java->ahead.outcome != SAW_NOTHING && java->caller.ip && may_be_caller(&sample->walk, java))
		return true;
	if (!CALL(hotspot_search_stack))
		return CALL(hotspot_leave_by_frame_pointer);
	take_frame_below(&sample->walk, java, java->cursor);
	return true;
}
