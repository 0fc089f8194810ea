/* Leaving the code that a PHP process generates, which keeps no frame pointer and has no tables. */
#pragma once
#include "runtimes/php_functions.h"

/* The most that a trace and a stub that it has called take of the stack. */
#define MAX_COMPILED_FRAME_WORDS 20
/* How far above the return address PCRE's caller may have put its arguments, and the most that a
 * pattern's frame takes. */
#define MAX_REGEX_ARGUMENT_WORDS 8
#define MAX_REGEX_FRAME_BYTES (128 << 10)
/* It pushes rbx, r15, r14, r13 and rbp first. */
#define REGEX_SAVED_FP 40

static __always_inline bool is_in(struct php_code *code, u64 address)
{
	return address - code->start < code->bytes;
}

static __always_inline bool is_expected_caller(struct php_jit *jit, u64 address)
{
	_Static_assert(PHP_LOOP_CALLERS == 3, "each is tried");
	return is_in(jit->callers, address) || is_in(jit->callers + 1, address) ||
	       is_in(jit->callers + 2, address);
}

static __always_inline int return_to_loop(struct walk *walk, struct php_jit *jit, u64 sp)
{
	/* A step that takes nothing off the stack would count as a move to another. */
	walk->hops -= at_most(sp, walk->sp);
	return return_to(walk, jit->loop, sp, walk->fp);
}

/* Under the hybrid VM, execute_ex jumps to compiled code, which then runs in that function's frame.
 * So the walk goes on as if from there, once the few words that a stub may have pushed are taken off.
 * The other VMs call it. Either way the first return address of the expected sort marks the place. */
static __always_inline int leave_compiled_code(struct sample *sample, struct php_jit *jit)
{
	struct walk *walk = &sample->walk;

	add_runtime_frame(sample, 0, FLAGS(PHP_IS_COMPILED));
	frame_pointer_of(walk);
	walk->cfa = walk->sp + (is_in(&jit->exit, walk->ip) ? jit->exit_frame_bytes : 0);
	BARRIER();
#pragma nounroll
	for (u64 pushed = 0; pushed < 8 * MAX_COMPILED_FRAME_WORDS; pushed += 8) {
		AFRESH(walk);
		if (!read_stack(walk, &walk->word, 1, walk->cfa + pushed + jit->loop_frame_bytes - 8))
			break;
		if (!is_expected_caller(jit, walk->word))
			continue;
		if (jit->loop)
			return return_to_loop(walk, jit, walk->cfa + pushed);
		return return_to(walk, walk->word, walk->cfa + pushed + 8, walk->fp);
	}
	/* A caller may have been inlined into its own. execute_ex keeps its stack aligned. */
	return jit->loop ? return_to_loop(walk, jit, (walk->cfa + 8) & ~15ULL) : give_up(sample);
}

/* Whether the instruction before it is `call *%reg`, `call *(%reg)` or `call *offset(%reg)`. */
static __always_inline bool follows_indirect_call(u64 address)
{
	u32 code;

	if (!READ_USER(&code, sizeof(code), address - sizeof(code)))
		return false;
	return (code >> 16 & 0x38ff) == 0x10ff || (code >> 8 & 0xf8ff) == 0x50ff;
}

/* A compiled pattern keeps the address of its arguments in rbp. They are at the bottom of its
 * caller's frame, and so just above the return address. Other code is left to the native walker. */
static __always_inline int leave_regex(struct sample *sample)
{
	struct walk *walk = &sample->walk;

	if (frame_pointer_of(walk) - walk->sp > MAX_REGEX_FRAME_BYTES)
		return 0;
#pragma nounroll
	for (u64 below = 0; below < 8 * MAX_REGEX_ARGUMENT_WORDS; below += 16) {
		AFRESH(walk);
		walk->cfa = (walk->fp & ~15ULL) - below;
		if (walk->cfa - REGEX_SAVED_FP <= walk->sp || !read_stack(walk, &walk->word, 1, walk->cfa - 8))
			return 0;
		if (follows_indirect_call(walk->word)) {
			add_runtime_frame(sample, 0, FLAGS(PHP_IS_REGEX));
			return return_to(walk, walk->word, walk->cfa, user_u64(walk->cfa - 8 - REGEX_SAVED_FP));
		}
	}
	return 0;
}
