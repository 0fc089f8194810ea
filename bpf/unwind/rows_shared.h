/* A binary's unwind table for x86-64: rows sorted by file offset. Each holds up to the next one, and
 * the last is RULE_NONE. A caller is looked up at its return address less one.
 *
 * A rule finds the CFA, which is the caller's stack pointer. The return address is just below it. */
#pragma once

struct unwind_row {
	u32 offset;
	/* From the low bits up: the kind, where the caller's frame pointer is, and a signed value. */
	u32 rule;
};

#define RULE_KIND_BITS 4
#define RULE_FP_BITS 8
#define RULE_VALUE_BITS 20

/* The binary says nothing of this code. */
#define RULE_NONE 0
/* CFA = sp + value, but for the value's note. */
#define RULE_SP 1
/* CFA = fp + value, likewise. */
#define RULE_FP 2
/* CFA = sp + 8, and 8 more where (ip & 15) >= value. */
#define RULE_PLT 3
/* The kernel's ucontext is at sp, and holds the interrupted registers. */
#define RULE_SIGNAL 4
/* The thread or the fiber began here. */
#define RULE_OUTERMOST 5
/* CFA = *(fp + (value >> 4)) + 8 * (value & 15): a function that has realigned its stack. */
#define RULE_FP_DEREF 6
/* The same, from sp. */
#define RULE_SP_DEREF 7
/* CFA = R + (value >> 4), where R is the register with the DWARF number (value & 15). */
#define RULE_REGISTER 8
#define RULE_UNSUPPORTED 9
/* As RULE_FP, in a function that moves to another stack: the CFA may lie below sp. */
#define RULE_SWITCH 10
/* CFA = *(sp + 8 * R + (value >> 4)) + 8. */
#define RULE_INDEXED 11
/* CFA = sp + (value >> 4), and the return address is in R, as in vfork. */
#define RULE_RETURN_IN_REGISTER 12
/* Generated code that states no rules, but keeps frame pointers, as V8's builtins do. */
#define RULE_CHAINED 13

/* The note in the low bits of a value. 1 to 6: the caller's rbx is at CFA - 8 - 8 * note. */
#define NOTE_MASK 7
/* The function never returns, so a fiber may begin with it and a null return address. */
#define NOTE_NO_RETURN 7

/* The value of RULE_OUTERMOST for the byte before an entry that functions return to, though no
 * call came before it. A leaf at that byte is at the `ret` of another function. */
#define BEFORE_ENTRY 1

/* Any other n: the caller's frame pointer is at CFA - 8 * n. */
#define FP_UNCHANGED 0
#define FP_AT_FP 254
#define FP_LOST 255
