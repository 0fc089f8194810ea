/* Stacks that are kept, because a table that they need is not in the kernel yet. */
#pragma once
#include "unwind/instructions_shared.h"

#define RECORD_KEPT_PAGE 7
#define RECORD_KEPT_STACK 8

#define KEPT_PAGE_BYTES 4096
#define KEPT_PAGE_WORDS 512
/* Cgroups share the agent's room for kept stacks in this many groups, by their ids. */
#define KEEPING_GROUPS 64
#define MAX_KEPT_SPANS 1024
#define MAX_MISSED_READS 32

/* Both records go through a ring of their own, before the RECORD_STACK that has their id. */
struct kept_page {
	u64 tag;
	u64 stack_id;
	u64 address;
	/* Of the process, the address and the words. */
	u64 hash;
	/* Left out if they have just been sent. */
	u64 words[KEPT_PAGE_WORDS];
};

/* It follows the stack's pages. */
struct kept_stack {
	u64 tag;
	u64 stack_id;
	/* As in struct sample. */
	u32 by_tables;
	u32 depth_wanted;
	u32 may_guess;
	/* Whether the pages go up to where the stack ends. */
	u32 is_whole;
	u64 thread_pointer;
	/* The index of the frame that the registers are of. Those before it are in the stack's record. */
	u64 first_frame;
	struct leaf_code leaf;
	/* A struct registers. */
	u64 registers[34];
};

/* Per-CPU room for the stack that is being kept. */
struct keeping {
	/* The parts of memory to keep, each from its first word. The second is mostly empty. */
	u64 starts[2];
	u64 ends[2];
	/* The page in hand, from this word on. */
	u64 next;
	u64 lowest_address;
	u64 largest_number;
	u64 hash;
	u64 seeks_own_stack;
	u32 is_sending;
	u32 has_failed;
	struct kept_stack stack;
	struct kept_page page;
};

/* The agent has the process's memory from `start` at its own address `copy`. */
struct kept_span {
	u64 start;
	u64 bytes;
	u64 copy;
};

struct user_read {
	u64 address;
	u64 bytes;
};

/* What the late program reads in place of a process. */
struct kept_memory {
	struct user_read read;
	/* Where the agent has that, or zero. */
	u64 copy;
	u64 span_count;
	u64 missed_count;
	struct user_read missed[MAX_MISSED_READS];
	/* Sorted. */
	struct kept_span spans[MAX_KEPT_SPANS];
};
