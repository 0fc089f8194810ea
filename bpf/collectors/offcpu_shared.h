/* What the off-CPU programs count and send. */
#pragma once

#define RECORD_BLOCK 6

/* In the `own` of struct config: the policies that take OffCPU. */
#define WITH_OFF_CPU 0
/* In that of struct policy_config: the shortest block to record, and the N of "one block in N". */
#define MIN_BLOCK_NS 0
#define ONE_IN 1

/* A count's key has the policy's index, plus MAX_POLICIES times one of these. */
#define STATE_SLEEPING 1
#define STATE_UNINTERRUPTIBLE 2
#define STATE_RUNNABLE 3

/* A thread has one block for each policy that records it, in lanes that count from zero. */
struct block_key {
	u64 task;
	u64 lane;
};

/* One stay off the CPU, for one policy. It is in a map while it lasts. When it ends it is counted
 * in the kernel, or sent as a RECORD_BLOCK: in Stream mode, and if a swap came in between. */
struct block {
	u16 tag;
	u16 map_set;
	u16 state;
	u16 cpu;
	u64 task;
	u64 since_ns;
	u64 until_ns;
	/* Zero if the stack could not be sent. */
	u64 stack_id;
	/* While it lasts, the thread's earlier waits for a CPU. At its end, how much of it was one. */
	u64 queued_ns;
	/* Zero in the marker that a census leaves on a thread. */
	u64 policy_id;
	/* Of the config that it began under, which is what `policy` is an index into. */
	u32 epoch;
	u32 policy;
	u32 one_in;
	u32 thread;
};

/* Per CPU, at the index of the map set. */
struct hook_ledger {
	u64 switches;
	/* Switches away from a thread that lives on, and those of them that some policy wanted. */
	u64 blocks;
	u64 wanted;
	/* Time that no thinning saves: on all switches, and on the wanted ones. */
	u64 filter_ns;
	u64 wanted_filter_ns;
	/* All other time, for all policies together. */
	u64 sample_ns;
};

/* Per CPU, indexed like struct policy_ledger. */
struct block_ledger {
	u64 wanted;
	u64 thinned;
	/* Those that came through both programs. With the thinned, they must add up to the wanted. */
	u64 begun;
	u64 too_short;
	u64 recorded;
	u64 map_full;
	u64 buffer_full;
	u64 sample_ns;
	/* The CPU time of its targets, from each switch to them until the next away. */
	u64 ran_ns;
};

/* Per CPU, whatever the map set. */
struct hook_clock {
	u64 switched_ns;
	/* The task that the last switch was to. */
	u64 running;
	/* The hook's last reading of the clock. */
	u64 left_ns;
};

#define MAX_CALL_GAPS 64

/* Per CPU: the latest gaps from the hook's last reading of the clock to the next program's first. */
struct call_gaps {
	u64 count;
	u64 gaps_ns[MAX_CALL_GAPS];
};
