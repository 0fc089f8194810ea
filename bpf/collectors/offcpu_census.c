/* The census: a task iterator that finds the threads which are off the CPU already, and disturbs
 * none. The agent's census.py says what becomes of them.
 *
 * It runs in the agent's task, where ticks and switches interrupt it, so it has room of its own. */
#include "collectors/offcpu_blocks.h"
#include "collectors/offcpu_census_shared.h"
#include "collectors/stack.h"

/* In the map of moves: the agent has been told of one, and has not looked since. */
#define MOVE_IS_ANNOUNCED 0

struct visit {
	u64 iterator;
	u64 task;
};

struct move_arguments {
	u64 cgroup;
	u64 path;
	u64 task;
};

static __always_inline u64 switches_of(u64 task)
{
	return read_u64(task + TASK_VOLUNTARY_SWITCHES) + read_u64(task + TASK_FORCED_SWITCHES);
}

/* Whether the hook may be at work on it, or it runs. The scheduler makes a task its queue's current
 * one before the hook ends its blocks, and clears `on_cpu` only after the hook has begun them. */
static __always_inline bool has_cpu(u64 task)
{
	bool is_chosen = TASK_RUN_DELAY ? read_u64(run_queue_of(task) + RQ_CURRENT) == task :
					  !read_u32(task + TASK_STATE);

	return is_chosen || (u8)read_u32(task + TASK_ON_CPU);
}

/* The scheduler's clock is told by the hook's at the moment that the agent got this CPU. A task's
 * own leaves out interrupts and stolen time, all of which are taken to have come before. */
static __always_inline u64 left_cpu_ns(u64 task)
{
	struct hook_clock *clock = array_entry(MAP(HOOK_CLOCK), 0);
	u64 agent = bpf_get_current_task(), queue, arrived_ns, left_ns, offset_ns;

	if (!TASK_RUN_DELAY || !clock)
		return 0;
	offset_ns = -read_u64(agent + TASK_LAST_ARRIVAL);
	if (clock->running == agent)
		offset_ns += clock->switched_ns;
	else
		offset_ns = bpf_ktime_get_ns() - scheduler_clock_ns(agent);
	queue = run_queue_of(task);
	arrived_ns = read_u64(task + TASK_LAST_ARRIVAL);
	/* It is zero if the task has been migrated since. */
	if ((left_ns = read_u64(task + TASK_EXEC_START)))
		left_ns += read_u64(queue + RQ_CLOCK) - read_u64(queue + RQ_TASK_CLOCK);
	left_ns = (left_ns > arrived_ns ? left_ns : arrived_ns) + offset_ns;
	return (s64)left_ns > 0 ? left_ns : 0;
}

/* Any block of an earlier plan will do as the marker. */
static __always_inline void look_at_blocks(struct config *config, struct sleeper *sleeper, u64 task)
{
	struct sighting *sighting = &sleeper->sighting;
	struct block_key key = {.task = task};
	struct block *open;

#pragma nounroll
	for (u32 lane = 0; lane < MAX_POLICIES; lane++) {
		key.lane = lane;
		if (!(open = bpf_map_lookup_elem(MAP(BLOCKS), &key)))
			break;
		sighting->lane = lane + 1;
		if (open->policy_id)
			sighting->begun_ns = open->since_ns;
		if (open->epoch == config->epoch) {
			sighting->unserved &= ~(1 << open->policy % MAX_POLICIES);
		} else {
			sleeper->marker = *open;
			sighting->is_marked = 1;
		}
		BARRIER();
	}
}

/* A block of no policy. If the thread wakes meanwhile it is left there, and the agent is not told:
 * to take it out again could take a block that the hook has put in its place. */
static __always_inline void mark(struct config *config, struct sleeper *sleeper, u64 task)
{
	struct block_key key = {.task = task, .lane = sleeper->sighting.lane};

	sleeper->marker = (struct block){
		.tag = RECORD_BLOCK,
		.state = state_in(read_u32(task + TASK_STATE)),
		.cpu = bpf_get_smp_processor_id(),
		.task = task,
		.since_ns = bpf_ktime_get_ns(),
		.queued_ns = earlier_waits_ns(task),
		.epoch = config->epoch - 1,
		.thread = thread_of(task),
	};
	sleeper->sighting.is_marked =
		!bpf_map_update_elem(MAP(BLOCKS), &key, &sleeper->marker, BPF_NOEXIST);
	/* For its ordering alone: the marker is there before has_cpu looks again. */
	__sync_fetch_and_add(&sleeper->marker.until_ns, 0);
}

static __always_inline void read_thread(struct sleeper *sleeper, u64 task)
{
	struct stack_header *header = &sleeper->header;
	u64 leader = leader_of(task);

	identify_task(header, task);
	bpf_probe_read_kernel(header->name, sizeof(header->name), (void *)(leader + TASK_COMM));
	/* In an exec, the registers are the old program's until the new one has been loaded. */
	if (!read_u64(read_u64(task + TASK_MM) + MM_END_CODE))
		header->start_stack = 0;
	bpf_probe_read_kernel(sleeper->registers, sizeof(struct registers),
			      (void *)bpf_task_pt_regs((void *)task));
	/* An unwinder has no use for what is no address, and the agent is spared most data so. */
	for (u32 i = 0; i < GENERAL_REGISTERS; i++)
		sleeper->registers[i] *= at_most(sleeper->registers[i] >> ADDRESS_BITS, 0);
	sleeper->sighting.ip = ((struct registers *)sleeper->registers)->ip;
	sleeper->sighting.sp = ((struct registers *)sleeper->registers)->sp;
	sleeper->sighting.thread_pointer = read_u64(task + TASK_THREAD_POINTER);
	header->kernel_frames = frames_in(
		bpf_get_task_stack((void *)task, sleeper->frames, sizeof(sleeper->frames), 0));
}

int census_visit(struct visit *ctx)
{
	struct sleeper *sleeper = array_entry(MAP(SLEEPER), 0);
	struct config *config = active_config();
	u64 task = ctx->task, switches, leader, *moved_ns, frames;
	struct sighting *sighting;
	u32 covering;

	if (!task || !sleeper || !config)
		return 0;
	/* A thread that has yet to run for the first time makes no block. */
	switches = switches_of(task);
	if (!switches || has_cpu(task) || (read_u32(task + TASK_STATE) & TASK_DEAD))
		return 0;
	covering = wanting(task, config, config->own[WITH_OFF_CPU] | config->contenders,
			   &sleeper->header.cgroup_id);
	sighting = &sleeper->sighting;
	*sighting = (struct sighting){.wanted = covering & config->own[WITH_OFF_CPU]};
	sighting->unserved = sighting->wanted;
	sleeper->header.covered_by = covering & config->contenders;
	sleeper->header.kernel_frames = 0;
	BARRIER();
	look_at_blocks(config, sleeper, task);
	if (!sighting->unserved && !sighting->is_marked)
		return 0;
	if (!sighting->is_marked)
		mark(config, sleeper, task);
	BARRIER();
	if (sighting->unserved)
		read_thread(sleeper, task);
	sighting->switches = switches;
	sighting->left_ns = left_cpu_ns(task);
	leader = leader_of(task);
	if ((moved_ns = bpf_map_lookup_elem(MAP(MOVES), &leader)))
		sighting->moved_ns = *moved_ns;
	if (has_cpu(task) || switches != switches_of(task))
		return 0;
	frames = sleeper->header.kernel_frames;
	OPAQUE(frames);
	if (frames <= MAX_KERNEL_FRAMES)
		bpf_seq_write(*(void **)ctx->iterator, sleeper,
			      sizeof(*sleeper) - (MAX_KERNEL_FRAMES - frames) * sizeof(u64));
	return 0;
}

/* On the raw tracepoint cgroup_attach_task. */
int offcpu_moved(struct move_arguments *ctx)
{
	u64 now_ns = bpf_ktime_get_ns(), leader = leader_of(ctx->task), flag = MOVE_IS_ANNOUNCED;
	struct config *config = active_config();
	u64 tag = RECORD_MOVED;

	bpf_map_update_elem(MAP(MOVES), &leader, &now_ns, BPF_ANY);
	if (config && !bpf_map_update_elem(MAP(MOVES), &flag, &now_ns, BPF_NOEXIST) &&
	    !notify(config->map_set, &tag, sizeof(tag)))
		bpf_map_delete_elem(MAP(MOVES), &flag);
	return 0;
}
