/* Telling what a frame runs. Each of these functions sets the walk's `words`, and says if it did.
 *
 * The collector moves and frees objects, so a frame's identity is fixed here, while the frame keeps
 * them alive: an id covers an object's address and a serial number that no other has had.
 *
 * A late walk has the stack as it was, and objects as they are. A JSFunction has often moved by
 * then, and another taken its place, so it must agree with what the frame holds besides. */
#pragma once
#include "runtimes/v8_code.h"

#define WRAPPER_SHARED 8
/* The calls that optimized code makes: to a distance, to %rcx or %r10, and through the roots. */
#define CALL_NEAR 0xe8
#define CALL_RCX 0xd1ff
#define CALL_R10 0xd2ff41
#define CALL_BY_ROOTS 0x95ff41

static __always_inline u64 position_in_code(struct walk *walk, struct v8_walk *v8)
{
	return 2 * (walk->ip - v8->code_start) + walk->after_call;
}

/* Once a function has baseline code, its data is that, and that has its bytecode. */
static __always_inline bool has_bytecode(struct v8_walk *v8, u64 bytecode)
{
	return v8->shared_data == bytecode ||
	       field_of(v8->shared_data, v8->build.layout.code_data) == bytecode;
}

/* The feedback vector moves as seldom as the bytecode does. */
static __always_inline bool read_by_vector(struct walk *walk, struct v8_walk *v8)
{
	u64 vector = slot_of(walk, v8, -(s64)v8->build.layout.vector_slot);

	v8->shared = is_object(vector) ? field_of(vector, V8_VECTOR_SHARED) : 0;
	return read_shared(v8);
}

/* For a frame of the interpreter's or of baseline code. Sets the walk's record. */
static __always_inline int read_unoptimized(struct sample *sample, struct v8_walk *v8)
{
	u64 bytecode;

	if (!sample->walk.has_moved_on)
		return read_function(v8);
	bytecode = slot_of(&sample->walk, v8, SLOT_BYTECODE);
	return (read_function(v8) && has_bytecode(v8, bytecode)) ||
	       (read_by_vector(&sample->walk, v8) && has_bytecode(v8, bytecode));
}

/* A bytecode handler stores its offset in the frame only before a call. */
static __always_inline u64 bytecode_offset(struct walk *walk, struct v8_walk *v8)
{
#ifdef FLEETPROF_X86_64
	struct registers *regs = REGISTERS(walk);

	if (regs->ip == walk->ip && v8->builtin >= v8->build.builtins.first_handler &&
	    regs->r12 == slot_of(walk, v8, SLOT_BYTECODE) && regs->r9 < MAX_CODE_BYTES)
		return regs->r9;
#endif
	return slot_of(walk, v8, SLOT_BYTECODE_OFFSET) >> SMI_SHIFT;
}

static __always_inline bool read_interpreted(struct walk *walk, struct v8_walk *v8)
{
	if (CALL(v8_read_unoptimized))
		return use_record(v8, V8_INTERPRETED, bytecode_offset(walk, v8));
	if (!walk->has_moved_on || !is_object(v8->record.object = slot_of(walk, v8, SLOT_BYTECODE)))
		return false;
	v8->record.serial = field_of(v8->record.object, V8_ARRAY_LENGTH);
	v8->words[0] = V8_UNREAD;
	v8->words[1] = slot_of(walk, v8, SLOT_ARGUMENTS) << 32 | bytecode_offset(walk, v8);
	return !v8->record.serial || use_record(v8, V8_BYTECODE, v8->words[1]);
}

/* Where all that is known of a frame is its function. */
static __always_inline bool read_somewhere(struct v8_walk *v8)
{
	return CALL(v8_read_unoptimized) && use_record(v8, V8_INTERPRETED, 0);
}

/* A function has one piece of baseline code, so this needs no look at the code itself. */
static __always_inline bool read_baseline(struct walk *walk, struct v8_walk *v8)
{
	return CALL(v8_read_unoptimized) && v8->shared_data == v8->code &&
	       use_record(v8, V8_BASELINE, position_in_code(walk, v8));
}

/* Whether optimized code is that of the frame's function. Failing that, a late walk makes do with
 * finding a call where the frame returns to. */
static __always_inline int is_code_of_frame(struct sample *sample, struct v8_walk *v8)
{
	u64 shared, before;

	shared = field_of(v8->code_data, v8->build.layout.deopt_shared);
	if (v8->build.layout.shared_is_wrapped)
		shared = field_of(shared, WRAPPER_SHARED);
	if (shared && shared == field_of(v8->function, v8->build.layout.function_shared))
		return true;
	if (!sample->walk.after_call || v8->is_guessed)
		return false;
	before = user_u64(sample->walk.ip - 8);
	if ((u8)(before >> 24) == CALL_NEAR)
		return is_v8_code(v8, sample->walk.ip + ((s64)before >> 32));
	return before >> 48 == CALL_RCX || before >> 40 == CALL_R10 ||
	       (before >> 8 & 0xffffff) == CALL_BY_ROOTS;
}

static __always_inline bool read_optimized(struct walk *walk, struct v8_walk *v8)
{
	if ((walk->has_moved_on || v8->is_guessed) && !CALL(v8_is_code_of_frame))
		return false;
	v8->record.object = v8->code;
	return READ_USER(&v8->record.serial, 8, v8->code_data - 1 + v8->build.layout.deopt_serial) &&
	       use_record(v8, V8_OPTIMIZED, position_in_code(walk, v8));
}

/* For an address in the walk's `code`. Under --interpreted-frames-native-stack, each function has
 * a copy of the interpreter's entry there. */
static __always_inline bool read_compiled(struct walk *walk, struct v8_walk *v8)
{
	if (v8->code_kind > v8->build.layout.baseline_kind)
		return read_optimized(walk, v8);
	if (v8->code_kind == v8->build.layout.baseline_kind)
		return read_baseline(walk, v8);
	return read_interpreted(walk, v8);
}
