/* The frame in which a thread was interrupted, which may be half made, or not there at all.
 *
 * Many builtins set up no frame, and the frame pointer is then their caller's. It is always that of
 * a frame of V8's, though, and a JavaScript frame says whose it is. So where the instructions don't
 * show the return address, the caller still has its name, and only its line is lost. */
#pragma once
#include "runtimes/v8_frames.h"

/* Where compiled code may still hand its call to other code. */
#define ENTRY_BYTES 128
#define PUSH_BYTES 1
#define MOVE_BYTES 3

static __always_inline bool is_within(struct v8_prologue *prologue, u64 offset)
{
	return offset - prologue->start < prologue->end - prologue->start;
}

/* The function that is being called, until its frame holds that. */
static __always_inline u64 callee(struct walk *walk)
{
#ifdef FLEETPROF_X86_64
	if (REGISTERS(walk)->ip == walk->ip)
		return REGISTERS(walk)->di;
#endif
	return 0;
}

static __always_inline void set_way(struct walk *walk, u64 kind, u64 return_at)
{
	walk->ahead.way = (struct way_out){kind, return_at};
}

/* Baseline code calls a builtin to set up its frame, which first pops that call's address. */
static __always_inline void leave_baseline_prologue(struct walk *walk, struct v8_walk *v8)
{
	u64 push = v8->build.builtins.baseline.push;

	if (v8->builtin == push)
		set_way(walk, WAY_WITHOUT_FRAME, walk->sp);
	else if (v8->builtin < push + PUSH_BYTES + MOVE_BYTES)
		set_way(walk, WAY_WITHOUT_FRAME, walk->sp + 8);
	else
		set_way(walk, WAY_BY_FRAME, 0);
}

/* As the native walker would, which has added the frame by then. */
static __always_inline void read_way_ahead(struct sample *sample, struct walk *walk,
					   struct v8_walk *v8)
{
	/* Past its entry, compiled code is without a frame only in its last few instructions. */
	bool is_in_body = v8->code && walk->ip - v8->code_start >= ENTRY_BYTES;

	if (!sample->by_tables) {
		walk->context_at = walk->interrupted_frame = 0;
		walk->ahead.steps_left = MANY_STEPS;
	}
	walk->ahead.is_chained = 1;
	walk->ahead.passes_calls = 0;
	walk->ahead.most_steps = is_in_body ? FEW_STEPS : MANY_STEPS / 2;
	walk->ahead.way.kind = WAY_UNKNOWN;
	sample->user_frames++;
	CALL(read_ahead);
	sample->user_frames--;
}

/* Makes the way either WAY_BY_FRAME, or WAY_WITHOUT_FRAME with the return address as `address`. */
static __always_inline int settle_way(struct sample *sample, struct v8_walk *v8)
{
	struct walk *walk = &sample->walk;
	struct way_out *way;
	bool may_be_frameless;

	way = &walk->ahead.way;
	if (way->kind == WAY_BY_FRAME || way->kind == WAY_UNKNOWN) {
		way->kind = WAY_BY_FRAME;
		return 0;
	}
	if (way->kind == WAY_MOVING)
		way->return_at = walk->sp;
	if (way->return_at)
		way->address = user_u64(way->return_at);
	if (way->kind == WAY_WITHOUT_FRAME)
		return 0;
	/* A jump to a register is a tail call, or one of a switch, with stale words on the stack. */
	may_be_frameless = v8->builtin < v8->build.builtins.bytes ||
			   (v8->code && walk->ip - v8->code_start < ENTRY_BYTES);
	walk->word = way->address;
	v8->next_is_guessed = may_be_frameless && (is_v8_code(v8, way->address) ||
						   (sample->by_tables && !IS_LATE && CALL(is_code)));
	way->kind = v8->next_is_guessed ? WAY_WITHOUT_FRAME : WAY_BY_FRAME;
	return 0;
}

/* Sets the walk's way out. A bytecode handler's frame pointer always leads on. */
static __always_inline void find_way(struct sample *sample, struct walk *walk, struct v8_walk *v8)
{
	struct v8_builtins *builtins = &v8->build.builtins;

	if (is_within(&builtins->baseline, v8->builtin))
		leave_baseline_prologue(walk, v8);
	else if (v8->builtin - builtins->first_handler < builtins->bytes - builtins->first_handler)
		set_way(walk, WAY_BY_FRAME, 0);
	else
		read_way_ahead(sample, walk, v8);
	CALL(v8_settle_way);
}

/* Whether the frame is being set up for the function that is being called. */
static __always_inline bool is_in_prologue(struct v8_walk *v8)
{
	struct v8_builtins *builtins = &v8->build.builtins;
	u64 has_function = builtins->interpreter.push + 3 * PUSH_BYTES + MOVE_BYTES;

	return is_within(&builtins->baseline, v8->builtin) ||
	       (v8->builtin >= builtins->interpreter.start && v8->builtin < has_function);
}
