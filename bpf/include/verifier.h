/* Ways to keep the verifier's work small, and the compiler from adding to it. */
#pragma once

/* Keeps the compiler from reasoning about a value, and so from dropping or moving a bounds check
 * that the verifier has to see. In a loop with two limits, it keeps them from becoming one. */
#define OPAQUE(value) asm volatile("" : "+r"(value))
/* Has what is in memory read again. The verifier then finds the paths that led here alike, and
 * checks what follows only once. */
#define BARRIER() asm volatile("" ::: "memory")
/* The same, at the start of a loop. It also keeps the compiler from working out the address of each
 * member beforehand, and holding them all on the stack. */
#define AFRESH(pointer) asm volatile("" : "+r"(pointer)::"memory")

/* For a power of two. The compiler would drop a mask that it knows to change nothing. */
static __always_inline u64 index_below(u64 index, u64 count)
{
	OPAQUE(index);
	return index & (count - 1);
}

/* 1 if a <= b, for values below 2^63, without a branch for the verifier to follow. */
static __always_inline u64 at_most(u64 a, u64 b)
{
	u64 difference = b - a;

	OPAQUE(difference);
	return 1 - (difference >> 63);
}
