/* What the on-CPU programs count and send. */
#pragma once

#define RECORD_SAMPLE 5

/* Both ledgers are per CPU, at index map_set * MAX_POLICIES + the timer's or policy's index. */
struct timer_ledger {
	u64 ticks;
	/* Ticks that no policy wanted. They count as filtered for every policy on the timer. */
	u64 unwanted;
	u64 filter_ns;
	/* Time after the filter, for all policies together. */
	u64 sample_ns;
};

struct policy_ledger {
	/* Ticks that only other policies wanted. */
	u64 filtered;
	u64 recorded;
	u64 map_full;
	u64 buffer_full;
	/* Time after the filter that this policy would have taken alone. */
	u64 sample_ns;
	/* The filter's time on the ticks that it wanted: that too falls on its targets. */
	u64 filter_ns;
};

/* RECORD_SAMPLE: goes through a per-CPU perf buffer for each sample in Stream mode. */
struct stream_sample {
	u16 tag;
	u16 map_set;
	u32 thread;
	u64 time_ns;
	u64 stack_id;
};

struct calibration_ledger {
	u64 ticks;
	u64 self_ns;
};
