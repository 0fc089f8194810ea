/* Per-CPU room for the sample in progress. It is how the functions of a program talk to each other,
 * since they take no arguments. */
#pragma once
#include "include/records_shared.h"
#include "unwind/walk_shared.h"

#define MAX_USER_FRAMES 512
#define MAX_KERNEL_FRAMES 127
#define MAX_RUNTIME_FRAMES 511
/* Those three, with room for one runtime frame more, which the verifier cannot rule out. */
#define MAX_STACK_WORDS 2175
#define MAX_HASHES 513

/* What the kernel remembers of a process, to notice when the agent must read its mappings. */
struct process_state {
	struct runtime_search search;
	u64 shape;
	u64 announced_ns;
	u32 quiet_ns;
	/* Its mappings seem to have changed, though its shape has not. */
	u32 is_doubted;
	/* The shape at its last listing, a hash of that listing, and how many more it may have. */
	u64 listed_shape;
	u64 listed_hash;
	u32 listings_left;
	/* It is young, or one of its files has taken the place of another. */
	u32 is_restless;
};

struct sample {
	/* The collector's filter sets these, and the header's map set, policies and cgroup. */
	u64 filtered_at_ns;
	u64 is_in_kernel;
	u64 kernel_ip;
	/* For the collector, from its filter to its record program. */
	u64 own[16];

	u32 announce;
	/* The process's mappings have changed, and it is too soon to announce that. */
	u32 has_changed;
	/* They were all listed for this very sample, and have this hash. */
	u64 is_listed;
	u64 listed_hash;
	u64 process_hash;
	/* Set if a policy is in Stream mode. */
	u64 thread;
	u64 kernel_hash;
	struct runtime_search search;

	/* The policies that have yet to record the last walk, and those that need another. */
	u32 served;
	u32 waiting;
	u32 depth_wanted;
	/* STACK_BY_TABLES, or zero. */
	u32 by_tables;
	/* Whether a policy that is served takes guesses. */
	u32 may_guess;
	u32 user_frames;
	u32 runtime_frames;
	u32 stop_flags;
	/* How many frames came before the first that was a guess, and why it was. Zero if none was. */
	u32 sure_frames;
	u32 sure_flags;
	/* Where the walk lacked a table: a hash of the memory that is kept, or zero if none is, and
	 * what the policy in hand wants of the walk that finishes it. */
	u64 kept_hash;
	u32 kept_depth;
	u32 kept_may_guess;
	/* How much of `frames` the stack's record has. */
	u64 words;

	/* The last reading of the clock, the time that each part took, and how much of that the
	 * policy in hand would have caused alone. */
	u64 mark_ns;
	u64 common_ns;
	u64 kernel_ns;
	u64 user_ns;
	u64 share_ns;

	/* One copy sends both. */
	struct stack_header header;
	u64 frames[MAX_STACK_WORDS];
	/* hashes[n] covers the process, its cgroup and its first n user frames. */
	u64 hashes[MAX_HASHES];
	/* Likewise for the first n runtime frames. The first of these is always zero. */
	u64 runtime_hashes[MAX_HASHES];
	/* Last, so that all that a filter writes lies close together. */
	struct walk walk;
};
