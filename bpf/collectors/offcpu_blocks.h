/* The two ends of a block. Every block that a policy wants adds one to exactly one outcome in its
 * ledger, here or, if it outlasts a swap, in the agent. */
#pragma once
#include "collectors/filter.h"
#include "collectors/offcpu_shared.h"
#include "collectors/record.h"

#define TASK_UNINTERRUPTIBLE 0x2
#define TASK_DEAD 0x80
/* With the first: a kernel thread that has no work, and waits for no device. */
#define TASK_NOLOAD 0x400

struct task_switch {
	/* Of the thread that is leaving, for one policy after another. */
	struct block block;
	struct block_key key;
	u64 ended_ns;
};

#define SWITCH(sample) ((struct task_switch *)(sample)->own)

static __always_inline struct hook_ledger *hook_ledger_of(u32 map_set)
{
	return array_entry(MAP(HOOK_LEDGERS), map_set);
}

static __always_inline struct block_ledger *block_ledger_of(u32 map_set, u32 policy)
{
	return array_entry(MAP(BLOCK_LEDGERS), map_set * MAX_POLICIES + policy);
}

static __always_inline u32 state_in(u32 task_state)
{
	if (!task_state)
		return STATE_RUNNABLE;
	if ((task_state & (TASK_UNINTERRUPTIBLE | TASK_NOLOAD)) == TASK_UNINTERRUPTIBLE)
		return STATE_UNINTERRUPTIBLE;
	return STATE_SLEEPING;
}

/* How long the task has waited on run queues, not counting a wait that is under way. The offsets
 * are zero where the kernel keeps no such account. */
static __always_inline u64 earlier_waits_ns(u64 task)
{
	return TASK_RUN_DELAY ? read_u64(task + TASK_RUN_DELAY) : 0;
}

static __always_inline u64 run_queue_of(u64 task)
{
	return read_u64(read_u64(task + TASK_CFS_RQ) + CFS_RQ_RQ);
}

static __always_inline u64 scheduler_clock_ns(u64 task)
{
	return read_u64(run_queue_of(task) + RQ_CLOCK);
}

/* How long the running task has had the CPU. */
static __always_inline u64 since_arrival_ns(u64 task)
{
	s64 ran_ns;

	if (!TASK_RUN_DELAY)
		return 0;
	ran_ns = scheduler_clock_ns(task) - read_u64(task + TASK_LAST_ARRIVAL);
	return ran_ns > 0 ? ran_ns : 0;
}

/* With the wait that is just ending. The scheduler adds that only after the tracepoint, and by its
 * own clock. */
static __always_inline u64 all_waits_ns(u64 task)
{
	u64 queued_at_ns, now_ns;

	if (!TASK_RUN_DELAY)
		return 0;
	queued_at_ns = read_u64(task + TASK_LAST_QUEUED);
	now_ns = scheduler_clock_ns(task);
	return earlier_waits_ns(task) +
	       (queued_at_ns && now_ns > queued_at_ns ? now_ns - queued_at_ns : 0);
}

/* The stack has to be sent now, when nobody knows yet whether the block will be long enough. */
static __always_inline void begin_block(struct sample *sample, struct config *config, u32 policy,
					struct block_ledger *ledger)
{
	struct block *block = &SWITCH(sample)->block;

	block->policy_id = config->policies[policy].id;
	block->policy = policy;
	block->one_in = config->policies[policy].own[ONE_IN];
	block->stack_id = send_stack(sample) ? sample->header.stack_id : 0;
	if (bpf_map_update_elem(MAP(BLOCKS), &SWITCH(sample)->key, block, BPF_ANY))
		ledger->map_full++;
	else
		SWITCH(sample)->key.lane++;
}

static __always_inline u64 *total_of(struct config *config, struct block *block, u32 state)
{
	u32 index = block->policy % MAX_POLICIES;
	struct count_key key = {.stack_id = block->stack_id, .policy = index + state * MAX_POLICIES};
	struct policy_config *policy = &config->policies[index];
	void *counts = array_entry(MAP(COUNTS), config->map_set);
	u64 *total;

	if (!counts)
		return NULL;
	total = bpf_map_lookup_elem(counts, &key);
	if (total || policy->held >= policy->max_stacks)
		return total;
	return add_count(counts, &key, config->map_set, index, policy);
}

/* All of the block or none of it. */
static __always_inline bool count_block(struct config *config, struct block *block)
{
	u64 *blocked = total_of(config, block, block->state), *queued;

	if (!blocked)
		return false;
	if (block->queued_ns) {
		if (!(queued = total_of(config, block, STATE_RUNNABLE)))
			return false;
		__sync_fetch_and_add(queued, block->queued_ns * block->one_in);
	}
	__sync_fetch_and_add(blocked,
			     (block->until_ns - block->since_ns - block->queued_ns) * block->one_in);
	return true;
}

static __always_inline void find_wait_for_cpu(struct block *block)
{
	s64 queued_ns = 0, whole_ns = block->until_ns - block->since_ns;

	if (block->state != STATE_RUNNABLE)
		queued_ns = all_waits_ns(block->task) - block->queued_ns;
	block->queued_ns = queued_ns < 0 ? 0 : queued_ns < whole_ns ? queued_ns : whole_ns;
}

/* Only the agent knows how much of it has been shown, and whose it is by now. */
static __always_inline void send_block(struct config *config, struct block *block)
{
	void *ring = ring_of(config->map_set);
	struct block_ledger *ledger;
	struct filter_value *policy;

	find_wait_for_cpu(block);
	if (ring && !bpf_ringbuf_output(ring, block, sizeof(*block), waking_for(ring, false)))
		return;
	policy = filter_entry(config->map_set, FILTER_POLICY, block->policy_id, 0);
	if (policy && (ledger = block_ledger_of(config->map_set, policy->include % MAX_POLICIES)))
		ledger->buffer_full++;
}

static __always_inline void judge_block(void *ctx, struct config *config, struct block *block,
					struct block_ledger *ledger)
{
	u32 index = block->policy % MAX_POLICIES;
	struct policy_config *policy = &config->policies[index];
	u32 buffer = policy->first_buffer + bpf_get_smp_processor_id();

	if (block->until_ns - block->since_ns < policy->own[MIN_BLOCK_NS]) {
		ledger->too_short++;
		return;
	}
	if (!block->stack_id) {
		ledger->buffer_full++;
		return;
	}
	find_wait_for_cpu(block);
	BARRIER();
	if (config->with_stream >> index & 1) {
		if (bpf_perf_event_output(ctx, MAP(BUFFERS), buffer, block, sizeof(*block)))
			ledger->buffer_full++;
		else
			ledger->recorded++;
	} else if (count_block(config, block)) {
		ledger->recorded++;
	} else {
		ledger->map_full++;
	}
}

/* Ends a task's blocks at `ended_ns`, and moves `mark_ns` on by the time that this takes. */
static __always_inline void end_blocks(void *ctx, struct config *config, struct sample *sample,
				       u64 task)
{
	struct block_key key = {.task = task};

#pragma nounroll
	for (u32 lane = 0; lane < MAX_POLICIES; lane++) {
		struct block *open, block;
		struct block_ledger *ledger;

		key.lane = lane;
		if (!(open = bpf_map_lookup_elem(MAP(BLOCKS), &key)))
			break;
		block = *open;
		block.until_ns = SWITCH(sample)->ended_ns;
		if (block.until_ns < block.since_ns)
			block.until_ns = block.since_ns;
		if (!(ledger = block_ledger_of(config->map_set, block.policy % MAX_POLICIES)))
			break;
		if (block.epoch == config->epoch)
			judge_block(ctx, config, &block, ledger);
		else
			send_block(config, &block);
		/* Last, so that the agent finds it here or in the ring, whenever it looks. */
		bpf_map_delete_elem(MAP(BLOCKS), &key);
		ledger->sample_ns += lap_ns(sample);
		BARRIER();
	}
}
