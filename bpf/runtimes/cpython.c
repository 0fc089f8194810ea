/* CPython's frames. It owns the code of the evaluation loop, and keeps its frames in a chain of its
 * own. Each native frame of the loop runs one Python frame that C called, and those that this one
 * called directly, so each turn follows the chain that far. The last turn takes what is left. */
#include "include/config.h"
#include "runtimes/cpython_code.h"
#include "runtimes/cpython_thread.h"

/* From 3.12 there is a link in the chain for each call from C, besides the frames. */
#define MAX_LINKS 1024
#define LINKS_PER_CALL 8

#define FLAGS(flags) ((u64)(flags) << 32)

int cpython_begin(void)
{
	struct sample *sample = sample_in_progress();
	struct config *config = sample ? config_of(sample->header.map_set) : NULL;
	struct cpython_walk *walk = array_entry(MAP(PY_WALK), 0);
	struct cpython_process *python;
	u64 process;

	if (!config || !walk)
		return 0;
	walk->is_done = 1;
	if (!(python = bpf_map_lookup_elem(MAP(PY_PROCESSES), &sample->walk.process)))
		return 0;
	walk->process = *python;
	process = mix(mix(sample->header.start_ns, sample->header.pid), sample->header.exec_count);
	/* With the seed, so that a new table of stacks is sent the code objects afresh too. */
	walk->salt = mix(config->seed, process);
	walk->code_type = walk->file = -1;
	walk->found = walk->sent_bytes = walk->links = walk->is_done = 0;
	walk->code.minor = python->minor;
	walk->frame = innermost_frame(&walk->process, process);
	return 0;
}

static __always_inline bool end_chain(struct sample *sample, struct cpython_walk *walk, u32 flags)
{
	if (walk->found)
		add_runtime_frame(sample, walk->held_code, walk->held_position | FLAGS(flags));
	walk->is_done = 1;
	return false;
}

/* Says whether the turn goes on. A frame's flags depend on what follows it and not on the depth
 * wanted, so that the first frames hash alike for every policy. */
static __always_inline bool follow_link(struct sample *sample, struct cpython_walk *walk)
{
	struct cpython_process *python = &walk->process;
	u64 code, instruction, entry, flags = 0, callee_position;

	if (walk->links++ >= MAX_LINKS)
		return end_chain(sample, walk, 0);
	if (!walk->frame)
		return end_chain(sample, walk, PYTHON_OUTERMOST);
	if (!READ_USER(walk->object, python->frame_bytes & 0xff, walk->frame))
		return end_chain(sample, walk, PYTHON_CALLER_LOST);
	walk->frame = MEMBER(u64, walk, python->frame_previous);
	entry = MEMBER(u8, walk, python->frame_entry);
	if (python->minor >= 12 && entry >= python->entry_owner) {
		walk->held_position |= FLAGS(PYTHON_CALLED_FROM_C);
		return true;
	}
	if (walk->found >= sample->depth_wanted || walk->found >= MAX_RUNTIME_FRAMES)
		return end_chain(sample, walk, 0);

	/* 3.14 keeps a tag in the pointer's low bits. */
	code = MEMBER(u64, walk, python->frame_code) & ~7ULL;
	instruction = MEMBER(u64, walk, python->frame_instruction);
	if (python->minor == 10) {
		instruction *= 2;
		flags = PYTHON_CALLED_FROM_C;
	} else {
		/* The instructions follow the fixed part of the code object. */
		instruction -= code + python->code_size;
		if (python->minor == 11)
			flags = entry & PYTHON_CALLED_FROM_C;
	}
	walk->next_position = FLAGS(flags) | (u32)instruction;
	BARRIER();
	/* Nothing can be trusted beyond a frame that is not one. */
	if (!(code = identify_code(sample, walk, code)))
		return end_chain(sample, walk, PYTHON_CALLER_LOST);
	BARRIER();

	callee_position = 0;
	if (walk->found++) {
		callee_position = walk->held_position;
		add_runtime_frame(sample, walk->held_code, callee_position);
	}
	walk->held_code = code;
	walk->held_position = walk->next_position;
	return sample->walk.has_ended || !(callee_position & FLAGS(PYTHON_CALLED_FROM_C));
}

int cpython_follow(void)
{
	struct sample *sample = sample_in_progress();
	struct cpython_walk *walk = array_entry(MAP(PY_WALK), 0);

	if (!sample || !walk || walk->is_done)
		return false;
#pragma nounroll
	for (u32 i = 0; i < LINKS_PER_CALL; i++) {
		AFRESH(sample);
		AFRESH(walk);
		if (!follow_link(sample, walk))
			return false;
	}
	return true;
}

int cpython_unwind(void)
{
	struct sample *sample = sample_in_progress();

	if (sample && sample->walk.is_first_turn)
		CALL(cpython_begin);
	for (u32 i = 0; i <= MAX_LINKS / LINKS_PER_CALL && CALL(cpython_follow); i++)
		;
	return 0;
}
