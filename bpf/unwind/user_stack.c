/* Reading the user stack into the sample, as deep as `depth_wanted`. */
#include "include/task.h"
#include "unwind/handover.h"
#include "unwind/heap_runtimes.h"

#ifdef HAVE_BTF

/* In an exec, the registers are the old program's until the new one has been loaded. */
static __always_inline bool read_registers(struct sample *sample, struct walk *walk)
{
	u64 task = address_of(RUNNING);

	bpf_probe_read_kernel(walk->registers, sizeof(struct registers),
			      (void *)bpf_task_pt_regs((void *)task));
	walk->thread_pointer = member_of(RUNNING, task, TASK_THREAD_POINTER);
	return !sample->is_in_kernel || read_u64(read_u64(task + TASK_MM) + MM_END_CODE);
}

/* Says whether the task has a user stack. Kernel threads and exiting tasks have no address space,
 * and the kernel's I/O workers no user code. Such a sample lacks nothing. */
static __always_inline bool begin_walk(struct sample *sample, struct walk *walk)
{
	struct registers *regs = REGISTERS(walk);

	sample->stop_flags = STACK_REACHED_NULL;
	walk->lacks_table = 0;
	if (!sample->header.start_stack || !(IS_LATE || read_registers(sample, walk)))
		return false;
	walk->ip = regs->ip;
	walk->sp = regs->sp;
	walk->fp = IS_32_BIT(*regs) ? 0 : regs->fp;
	walk->block_at = NO_BLOCK;
	walk->after_call = walk->hops = walk->fp_at = walk->owner = 0;
	return regs->ip && (!sample->by_tables || CALL(begin_by_tables));
}

/* Takes at least one step, and says whether the walk goes on. */
static __always_inline bool take_turn(struct sample *sample)
{
	int outcome = sample->walk.owner ? CALL(offer_to_runtime) : UNWIND_NATIVELY;

	if (outcome != UNWIND_NATIVELY)
		return outcome == WAS_UNWOUND;
	return sample->by_tables ? CALL(walk_tables) : CALL(walk_frame_pointers);
}

int read_user_stack(void)
{
	struct sample *sample = sample_in_progress();
	bool goes_on;

	if (!sample)
		return 0;
	sample->user_frames = sample->runtime_frames = sample->sure_frames = 0;
	goes_on = begin_walk(sample, &sample->walk);
	if (!IS_LATE) {
		sample->walk.resumption.frames = 0;
	} else if (sample->walk.resumption.frames) {
		sample->user_frames = sample->walk.resumption.frames;
		sample->walk.after_call = 1;
	}
	sample->walk.has_runtimes = CALL(find_runtimes);
	for (u32 i = 0; goes_on && i < MAX_USER_FRAMES; i++)
		goes_on = take_turn(sample);
	if (sample->walk.lacks_table) {
		sample->user_frames = sample->walk.frames_at_lack;
		end_walk(sample, STOPPED(STOP_TABLE_NOT_READY));
	}
	sample->walk.has_ended = 1;
	if (!sample->walk.has_moved_on) {
		if (sample->walk.has_runtimes)
			CALL(finish_runtimes);
		if (sample->user_frames && heap_runtimes_due(sample))
			CALL(read_heap_runtimes);
	}
	close_up_runtime_frames(sample);
	return 0;
}

#else

/* The kernel has read the frames: see begin_sample. */
int read_user_stack(void)
{
	struct sample *sample = sample_in_progress();
	u64 *frames, count;

	if (!sample)
		return 0;
	frames = user_frames_of(sample);
	count = sample->user_frames;
	for (u32 i = 0; i < MAX_USER_FRAMES && i < count; i++) {
		sample->hashes[i + 1] = mix(sample->hashes[i], frames[i]);
		OPAQUE(count);
	}
	return 0;
}

#endif
