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
/* CFA = sp + value. */
#define RULE_SP 1
/* CFA = fp + value. */
#define RULE_FP 2
/* CFA = sp + 8, and 8 more where (ip & 15) >= value. */
#define RULE_PLT 3
/* The kernel's ucontext is at sp, and holds the interrupted ip, sp and fp. */
#define RULE_SIGNAL 4
/* The thread began here. */
#define RULE_OUTERMOST 5
/* CFA = *(fp + value): a function that has realigned its stack. */
#define RULE_FP_DEREF 6
/* CFA = *(sp + value) + 8. */
#define RULE_SP_DEREF 7
/* CFA = the register with the DWARF number (value & 15), + (value >> 4). Only a leaf's is known. */
#define RULE_REGISTER 8
#define RULE_UNSUPPORTED 9
/* As RULE_FP, in a function that moves to another stack: the CFA may lie below sp. */
#define RULE_SWITCH 10

/* Any other n: the caller's frame pointer is at CFA - 8 * n. */
#define FP_UNCHANGED 0
#define FP_AT_FP 254
#define FP_LOST 255
