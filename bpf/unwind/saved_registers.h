/* The registers of the frame in hand, as far as the table unwinder can know them. */
#pragma once
#include "unwind/walk.h"

#define DWARF_BX 3
/* For each of DWARF's register numbers, a nibble with its place in struct registers, and one with
 * its place among a ucontext's. */
#define REGISTER_PLACES 0x01236789f4ed5bcaULL
#define CONTEXT_PLACES 0x76543210fa89becdULL
#define CONTEXT_REGISTERS 40
#define NIBBLE(nibbles, index) ((nibbles) >> 4 * ((index) & 15) & 15)

/* How many calls lie between the frame that was last added and one that was interrupted. */
static __always_inline u32 calls_from_interrupt(struct sample *sample)
{
	return sample->user_frames - sample->walk.interrupted_frame - 1;
}

/* Generated code, in a process that no runtime reads. */
static __always_inline bool is_of_unknown_compiler(struct walk *walk)
{
	return walk->guessed_for == STOP_BROKEN_CHAIN && !walk->has_runtimes;
}

/* Below the frame pointer, HotSpot's interpreter keeps an address in its caller's frame. */
static __always_inline bool may_be_hotspots_frame(struct walk *walk)
{
	return read_stack(walk, &walk->word, 1, walk->fp - 8) && walk->word - walk->fp < 1 << 16;
}

/* As it was where the tick, or the latest signal, interrupted the thread. */
static __always_inline u64 interrupted_register(struct walk *walk, u64 number)
{
	if (walk->context_at)
		return user_u64(walk->context_at + CONTEXT_REGISTERS + 8 * NIBBLE(CONTEXT_PLACES, number));
	return walk->registers[index_below(NIBBLE(REGISTER_PLACES, number), 16)];
}
