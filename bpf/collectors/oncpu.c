/* On-CPU sampling, on a timer for each CPU and rate. Every tick adds one to exactly one outcome in
 * the ledger of each policy on its timer.
 *
 * Each program returns 0, which tells the kernel to write no perf record of its own. */
#include "collectors/filter.h"
#include "collectors/oncpu_shared.h"
#include "collectors/record.h"
#include "collectors/stack.h"

struct tick {
	struct registers regs;
	u64 sample_period;
	u64 addr;
};

struct filtered_tick {
	u64 timer;
	u64 filter_ns;
};

#define TICK(sample) ((struct filtered_tick *)(sample)->own)

static __always_inline struct timer_ledger *timer_ledger_of(u32 map_set, u32 timer)
{
	return array_entry(MAP(TIMER_LEDGERS), map_set * MAX_POLICIES + timer);
}

static __always_inline struct policy_ledger *policy_ledger_of(u32 map_set, u32 policy)
{
	return array_entry(MAP(POLICY_LEDGERS), map_set * MAX_POLICIES + policy);
}

/* Here and not when recording, so that a refused tail call costs only those that wanted it. */
static __always_inline void count_filtered(u32 map_set, u32 policies)
{
	for (u32 i = 0; i < MAX_POLICIES && policies; i++, policies >>= 1) {
		struct policy_ledger *ledger;

		if ((policies & 1) && (ledger = policy_ledger_of(map_set, i)))
			ledger->filtered++;
	}
}

int oncpu_filter(struct tick *ctx)
{
	u64 started_ns = bpf_ktime_get_ns(), period_ns = ctx->sample_period, now_ns;
	struct config *config = active_config();
	struct sample *sample = sample_in_progress();
	struct timer_ledger *ledger;
	u32 candidates = 0, wanted;

	if (!config || !sample)
		return 0;
	for (u32 i = 0; i < MAX_POLICIES; i++) {
		if (config->timers[i].period_ns == period_ns) {
			TICK(sample)->timer = i;
			candidates = config->timers[i].policies;
			break;
		}
	}
	/* A timer is opened before its policies are in force, and closed after. */
	if (!candidates)
		return 0;

	wanted = wanted_by(config, candidates, &sample->header.cgroup_id);
	ledger = timer_ledger_of(config->map_set, TICK(sample)->timer);
	if (!ledger)
		return 0;
	if (wanted)
		count_filtered(config->map_set, candidates & ~wanted);
	now_ns = bpf_ktime_get_ns();
	ledger->ticks++;
	ledger->filter_ns += now_ns - started_ns;
	if (!wanted) {
		ledger->unwanted++;
		return 0;
	}
	sample->header.map_set = config->map_set;
	sample->header.policies = wanted;
	sample->filtered_at_ns = now_ns;
	TICK(sample)->filter_ns = now_ns - started_ns;
	sample->is_in_kernel = !IN_USER_MODE(ctx->regs);
	sample->kernel_ip = ctx->regs.ip;
	go_to_record(ctx);
	return 0;
}

static __always_inline void count_stack(struct sample *sample, u32 index,
					struct policy_config *policy, struct policy_ledger *ledger)
{
	struct count_key key = {.stack_id = sample->header.stack_id, .policy = index};
	void *counts = array_entry(MAP(COUNTS), sample->header.map_set);
	u64 *count;

	if (!counts) {
		ledger->map_full++;
		return;
	}
	count = bpf_map_lookup_elem(counts, &key);
	if (!count && policy->held < policy->max_stacks) {
		if (!send_stack(sample)) {
			ledger->buffer_full++;
			return;
		}
		count = add_count(counts, &key, sample->header.map_set, index, policy);
	}
	if (!count) {
		ledger->map_full++;
		return;
	}
	__sync_fetch_and_add(count, 1);
	ledger->recorded++;
}

/* The stack itself goes once, as it does for counting, so a buffer holds many more samples. */
static __always_inline void stream_sample(void *ctx, struct sample *sample,
					  struct policy_config *policy, struct policy_ledger *ledger)
{
	u32 buffer = policy->first_buffer + bpf_get_smp_processor_id();
	struct stream_sample event = {
		.tag = RECORD_SAMPLE,
		.time_ns = sample->filtered_at_ns,
		.stack_id = sample->header.stack_id,
		.thread = sample->thread,
		.map_set = sample->header.map_set,
	};

	if (send_stack(sample) &&
	    !bpf_perf_event_output(ctx, MAP(BUFFERS), buffer, &event, sizeof(event)))
		ledger->recorded++;
	else
		ledger->buffer_full++;
}

int oncpu_record(struct tick *ctx)
{
	struct sample *sample = sample_in_progress();
	struct config *config = sample ? config_of(sample->header.map_set) : NULL;
	struct timer_ledger *timer =
		config ? timer_ledger_of(config->map_set, TICK(sample)->timer) : NULL;

	if (!timer)
		return 0;
	begin_sample(ctx, config, sample);
	for (u32 n = 0; n < MAX_POLICIES && has_next_policy(sample); n++) {
		u32 i = next_policy();
		struct policy_ledger *ledger = policy_ledger_of(config->map_set, i);

		if (!ledger)
			break;
		AFRESH(sample);
		AFRESH(config);
		if (config->with_stream >> i & 1)
			stream_sample(ctx, sample, &config->policies[i], ledger);
		else
			count_stack(sample, i, &config->policies[i], ledger);
		ledger->filter_ns += TICK(sample)->filter_ns;
		ledger->sample_ns += policy_time_ns(sample);
	}
	timer->sample_ns += sample->mark_ns - sample->filtered_at_ns;
	return 0;
}

/* Stands in for the programs above while the cost of a bare tick is measured. It times itself as
 * they do, so that what their clocks cannot see ends up in that cost. */
int oncpu_calibrate(struct tick *ctx)
{
	u64 started_ns = bpf_ktime_get_ns();
	struct calibration_ledger *ledger = array_entry(MAP(CALIBRATION), 0);

	if (ledger) {
		ledger->ticks++;
		ledger->self_ns += bpf_ktime_get_ns() - started_ns;
	}
	return 0;
}
