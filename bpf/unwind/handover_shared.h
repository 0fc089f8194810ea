/* Which runtimes a process has, and which of its code they own. */
#pragma once

/* Their tags count from one. */
#define MAX_RUNTIMES 7
#define MAX_CODE_RANGES 8

/* A fork, an exec or a reused PID has another. */
struct process_key {
	u64 pid;
	u64 start_ns;
	u64 exec_count;
	u64 start_stack;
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
	/* Unused ones come last, and have no length. */
	struct code_range ranges[MAX_CODE_RANGES];
};
