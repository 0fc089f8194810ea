/* Which runtimes a process has, and which of its code they own. */
#pragma once

/* Their tags count from one. */
#define MAX_RUNTIMES 7
#define MAX_CODE_RANGES 8

/* Flags of a frame in an interpreter's own chain, by which the agent's interleave.py places it. */
#define RUNTIME_CALLED_FROM_C 1
#define RUNTIME_OUTERMOST 2
#define RUNTIME_CALLER_LOST 4

/* A fork, an exec or a reused PID has another. */
struct process_key {
	u64 pid;
	u64 start_ns;
	u64 exec_count;
	u64 start_stack;
};

/* One process, its relatives by fork, or all that run one program in a cgroup: see ranges.py. */
struct adopted_key {
	u64 pid;
	u64 start_stack;
	/* The sizes of its code and data. */
	u64 program;
	u64 cgroup_id;
};

/* How far the runtimes that find their own processes have come with one. */
struct runtime_search {
	/* A bit for each tag. */
	u32 found;
	/* Samples that they have looked at, since the process was last announced. */
	u32 looks;
};

struct code_range {
	u64 start;
	u32 length;
	u32 runtime;
};

struct code_ranges {
	/* A bit for each tag. A runtime may be here and own no range. */
	u64 runtimes;
	/* Where the program's code began in the process that was adopted. */
	u64 program_start;
	/* Unused ones come last, and have no length. */
	struct code_range ranges[MAX_CODE_RANGES];
};
