/* Off-CPU profiling, on the raw tracepoint sched_switch. It runs in the thread that is leaving the
 * CPU, and reads its stack then. The census finds those that left before a policy wanted them.
 *
 * Interrupts are off here, so no tick can come and use the same per-CPU room. */
#include "collectors/offcpu_blocks.h"
#include "collectors/stack.h"

struct switch_arguments {
	u64 was_preempted;
	u64 previous;
	u64 next;
};

/* Zero where it is no block: the CPU was idle, or the thread has ended. */
static __always_inline u32 state_of(struct switch_arguments *ctx)
{
	u32 state;

	if (!(u32)bpf_get_current_pid_tgid())
		return 0;
	state = read_u32(ctx->previous + TASK_STATE);
	if (state & TASK_DEAD)
		return 0;
	return (u8)ctx->was_preempted ? STATE_RUNNABLE : state_in(state);
}

/* Leaves in the sample the policies that take this block. They draw by chance, since every Nth
 * block of a program that loops could be the same one, and with one number, so as to share walks. */
static __always_inline void thin(struct config *config, struct sample *sample, u32 wanted,
				 u64 ran_ns)
{
	u64 chance = bpf_get_prandom_u32();

	for (u32 i = 0; i < MAX_POLICIES && wanted; i++, wanted >>= 1) {
		struct block_ledger *ledger;
		u64 is_taken;

		if (!(wanted & 1) || !(ledger = block_ledger_of(config->map_set, i)))
			continue;
		is_taken = ((chance * config->policies[i].own[ONE_IN] >> 32) - 1) >> 63;
		OPAQUE(is_taken);
		ledger->wanted++;
		ledger->ran_ns += ran_ns;
		ledger->thinned += 1 - is_taken;
		sample->header.policies |= is_taken << i;
	}
}

int offcpu_switch(struct switch_arguments *ctx)
{
	u64 started_ns = bpf_ktime_get_ns(), ran_ns, ending_ns, now_ns, filter_ns;
	struct config *config = active_config();
	struct sample *sample = sample_in_progress();
	struct hook_clock *clock = array_entry(MAP(HOOK_CLOCK), 0);
	struct hook_ledger *hook = config ? hook_ledger_of(config->map_set) : NULL;
	u32 wanted = 0;

	if (!hook || !sample || !clock)
		return 0;
	sample->mark_ns = started_ns;
	/* Some kernels skip the hook at a few switches to a task. Its block is then ended here. */
	if (clock->switched_ns && clock->running != ctx->previous) {
		clock->switched_ns = SWITCH(sample)->ended_ns = started_ns - since_arrival_ns(ctx->previous);
		end_blocks(ctx, config, sample, ctx->previous);
	}
	BARRIER();
	SWITCH(sample)->ended_ns = started_ns;
	end_blocks(ctx, config, sample, ctx->next);
	BARRIER();
	ran_ns = clock->switched_ns ? started_ns - clock->switched_ns : 0;
	clock->switched_ns = started_ns;
	clock->running = ctx->next;
	ending_ns = sample->mark_ns - started_ns;
	hook->sample_ns += ending_ns;

	sample->header.policies = 0;
	if ((SWITCH(sample)->block.state = state_of(ctx))) {
		hook->blocks++;
		wanted = wanted_by(config, config->own[WITH_OFF_CPU], &sample->header.cgroup_id);
	}
	if (wanted)
		thin(config, sample, wanted, ran_ns);
	BARRIER();
	clock->left_ns = now_ns = bpf_ktime_get_ns();
	hook->switches++;
	filter_ns = now_ns - started_ns - ending_ns;
	hook->filter_ns += filter_ns;
	if (!wanted)
		return 0;
	hook->wanted++;
	hook->wanted_filter_ns += filter_ns;
	if (!sample->header.policies)
		return 0;

	sample->header.map_set = config->map_set;
	sample->filtered_at_ns = now_ns;
	sample->is_in_kernel = 1;
	sample->kernel_ip = 0;
	SWITCH(sample)->key = (struct block_key){.task = ctx->previous};
	SWITCH(sample)->block = (struct block){
		.tag = RECORD_BLOCK,
		.state = SWITCH(sample)->block.state,
		.cpu = bpf_get_smp_processor_id(),
		.task = ctx->previous,
		.since_ns = started_ns,
		.queued_ns = earlier_waits_ns(ctx->previous),
		.epoch = config->epoch,
		.map_set = config->map_set,
		.thread = current_thread(),
	};
	go_to_record(ctx);
	return 0;
}

int offcpu_record(struct switch_arguments *ctx)
{
	struct sample *sample = sample_in_progress();
	struct config *config = sample ? config_of(sample->header.map_set) : NULL;
	struct hook_ledger *hook = config ? hook_ledger_of(config->map_set) : NULL;
	struct hook_clock *clock = array_entry(MAP(HOOK_CLOCK), 0);

	if (!hook || !clock)
		return 0;
	begin_sample(ctx, config, sample);
	for (u32 n = 0; n < MAX_POLICIES && has_next_policy(sample); n++) {
		u32 i = next_policy();
		struct block_ledger *ledger = block_ledger_of(config->map_set, i);

		if (!ledger)
			break;
		AFRESH(sample);
		AFRESH(config);
		begin_block(sample, config, i, ledger);
		ledger->begun++;
		ledger->sample_ns += policy_time_ns(sample);
	}
	hook->sample_ns += sample->mark_ns - sample->filtered_at_ns;
	clock->left_ns = sample->mark_ns;
	return 0;
}

/* Attached behind the hook for a moment. Between the two, the kernel returns from one program and
 * calls another: all that a switch pays for the hook, and that the hook's own clock cannot see. */
int offcpu_calibrate(struct switch_arguments *ctx)
{
	u64 now_ns = bpf_ktime_get_ns();
	struct hook_clock *clock = array_entry(MAP(HOOK_CLOCK), 0);
	struct call_gaps *gaps = array_entry(MAP(CALL_GAPS), 0);

	if (clock && gaps && clock->left_ns) {
		gaps->gaps_ns[gaps->count++ % MAX_CALL_GAPS] = now_ns - clock->left_ns;
		clock->left_ns = 0;
	}
	return 0;
}
