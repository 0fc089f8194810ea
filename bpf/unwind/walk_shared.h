/* The walk of a user stack that is in progress. It is in a map so that all functions can reach it,
 * and so that the verifier knows nothing of it, and finds every frame's paths alike. */
#pragma once
#include "unwind/handover_shared.h"
#include "unwind/instructions_shared.h"
#include "unwind/tables_shared.h"

#define STACK_BLOCK_WORDS 32

/* Where a runtime last handed the walk back, with nothing lacking or guessed so far. A stack is kept
 * only from there on: that part seldom changes, and needs nothing more of the process. */
struct resumption {
	/* How many frames came before. Zero if there is no such place. */
	u64 frames;
	u64 ip;
	u64 sp;
	u64 fp;
};

struct walk {
	/* In a frame's order, so that one read sets both. */
	u64 fp;
	u64 ip;
	u64 sp;
	/* The caller's stack pointer, once it has been found. */
	u64 cfa;
	/* One where `ip` is a return address: its call may be the last instruction of a function. */
	u64 after_call;
	u64 hops;
	u64 thread_pointer;
	/* Whether a table or a mapping was not in the kernel yet, and the file of the first. */
	u64 lacks_table;
	u64 lacked_file;
	/* How many frames had been found by then. Any more are unchecked guesses. */
	u64 frames_at_lack;
	struct resumption resumption;
	/* The part of the stack that was last read. */
	u64 block_at;
	u64 block[STACK_BLOCK_WORDS];

	/* The tag of the runtime whose turn it is, whether this is its first in the walk, and whether
	 * the native frames have ended. */
	u32 owner;
	u32 is_first_turn;
	u32 has_ended;
	/* A bit for each runtime that has had a turn. */
	u32 begun;
	u32 has_runtimes;
	/* By an entry of its own, which alone has all of its ranges. */
	u32 is_adopted;
	/* In a late walk: memory outside the stack is as it is now, and the thread has run since. */
	u64 has_moved_on;
	struct process_key process;
	/* The entry that serves the process, and how far its program lies from that entry's. */
	struct adopted_key adopted;
	u64 program_shift;
	struct code_ranges owners;

	/* For the table unwinder. Where the frame pointer was saved, while nothing has needed it. */
	u64 fp_at;
	/* Where rbx was saved, and the ucontext of the latest signal. Zero if there is none. */
	u64 bx_at;
	u64 context_at;
	/* The index of the frame that this signal interrupted. */
	u64 interrupted_frame;
	/* The agent has written no pages for the process, or they lack some of the stack's code. */
	u64 is_unheard_of;
	/* Whether the last step was out of generated code. */
	u32 in_chain;
	/* Why the latest such step had no row, as a STOP. */
	u32 guessed_for;
	/* The process has mapped no code since the agent looked. */
	u32 is_settled;
	u32 low;
	u32 count;
	u32 rule;
	u64 row;
	u64 word;
	struct leaf_code leaf;
	struct look_ahead ahead;
	struct page_key key;
	struct mapping mapping;
	struct mapped_file file;

	/* The leaf's struct registers. */
	u64 registers[34];
};
