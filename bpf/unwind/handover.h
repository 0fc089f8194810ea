/* Handing the walk over to a language runtime, and taking it back.
 *
 * A runtime is the function `int NAME_unwind(void)` in runtimes/NAME.c, and is of one of two sorts.
 *
 * One whose frames are in the heap is called once, when the native frames have ended, in processes
 * of which the agent may know nothing. It starts from the walk's thread pointer, adds all of its
 * frames, and says whether the process is one of its own. heap_runtimes.h decides when that is worth
 * a try.
 *
 * One whose frames are on the native stack is given its processes by the agent. It is called at each
 * frame whose address is in one of its ranges, with that frame's ip and sp in the walk, and
 * its frame pointer from frame_pointer_of. It adds the frames that run there, and returns:
 *
 * - return_to(...), if it has found the caller, as a JIT compiler's runtime must;
 * - give_up(...), if nobody can;
 * - zero, to have the frame unwound as any other, as an interpreter's loop is.
 *
 * It is called once more when the native frames have ended, so that an interpreter can add those of
 * its frames that the walk did not reach. These are plain calls, so a stack may change hands at
 * every frame.
 *
 * Either has 3 levels of functions, and 256 bytes of stack, of which each takes a multiple of 32.
 * The process owns all the memory that a runtime reads: bound each loop, and clamp each length. */
#pragma once
#include "include/ring.h"
#include "unwind/walk.h"

#define GAVE_UP 2

static __always_inline struct process_key *process_of(struct sample *sample)
{
	sample->walk.process = (struct process_key){sample->header.pid, sample->header.start_ns,
						    sample->header.exec_count, sample->header.start_stack};
	return &sample->walk.process;
}

/* They wait behind the room of the other frames, until it is known where those end. */
static __always_inline struct runtime_frame *runtime_frames_of(struct sample *sample)
{
	return (struct runtime_frame *)(sample->frames + MAX_KERNEL_FRAMES + MAX_USER_FRAMES);
}

/* Stacks that differ in a word are different stacks. */
static __always_inline void add_runtime_frame(struct sample *sample, u64 first, u64 second)
{
	u64 at = sample->runtime_frames;
	u16 mark = (sample->walk.sp / 8 | 1 << 15) & (sample->walk.has_ended - 1);

	OPAQUE(at);
	if (at >= MAX_RUNTIME_FRAMES)
		return;
	runtime_frames_of(sample)[at] =
		(struct runtime_frame){sample->walk.owner, mark, sample->user_frames, {first, second}};
	sample->runtime_hashes[at + 1] =
		mix(mix(sample->runtime_hashes[at] + sample->walk.owner, first), second);
	sample->runtime_frames = at + 1;
}

/* Moves them up to the user frames, once all runtimes have had their turns. */
static __always_inline void close_up_runtime_frames(struct sample *sample)
{
	u64 at = sample->user_frames;
	u64 bytes = (sample->runtime_frames & MAX_RUNTIME_FRAMES) * sizeof(struct runtime_frame);

	OPAQUE(at);
	/* The two may overlap. The helper copies upwards, and so reads each word before it is lost. */
	if (bytes && at <= MAX_USER_FRAMES)
		bpf_probe_read_kernel(user_frames_of(sample) + at, bytes, runtime_frames_of(sample));
}

/* An `ip` of zero says that the thread began here. */
static __always_inline int return_to(struct walk *walk, u64 ip, u64 sp, u64 fp)
{
	walk->ip = CODE_ADDRESS(ip);
	walk->cfa = sp;
	walk->fp = fp;
	walk->fp_at = 0;
	walk->after_call = 1;
	return true;
}

/* For a frame whose caller can't be found, where a guess by frame pointer might skip one. */
static __always_inline int give_up(struct sample *sample)
{
	end_walk(sample, STOPPED(STOP_UNCERTAIN_CALLER));
	return GAVE_UP;
}

/* Stacks come first: runtimes' records take no more than half of the ring. */
static __always_inline void *ring_for_runtime(struct sample *sample)
{
	void *ring = ring_of(sample->header.map_set);

	if (!ring ||
	    bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) > bpf_ringbuf_query(ring, BPF_RB_RING_SIZE) / 2)
		return NULL;
	return ring;
}

/* Sends `record` and the `bytes` that follow it. Says whether there was room. An urgent one wakes
 * the agent, as when that must read the process while it lives. */
static __always_inline bool send_runtime_record(struct sample *sample, void *ring,
						struct runtime_record *record, u64 id, u64 bytes,
						bool is_urgent)
{
	*record = (struct runtime_record){RECORD_RUNTIME, sample->header.map_set,
					  sample->header.policies, sample->walk.owner, id};
	return !bpf_ringbuf_output(ring, record, sizeof(*record) + bytes, waking_for(ring, is_urgent));
}
