/* CPython's frames. They are in a chain of its own, in the heap, which is read whole once the native
 * frames have ended. The agent finds their places among those. */
#include "include/config.h"
#include "runtimes/cpython_code.h"
#include "runtimes/cpython_thread.h"
#include "runtimes/thread_keys.h"

#define MAX_LINKS 1024
#define LINKS_PER_CALL 8
/* No memory is mapped below, and most words among the keys are zero or a serial number. */
#define LOWEST_ADDRESS 4096

#define FLAGS(flags) ((u64)(flags) << 32)

int cpython_read_keys(void)
{
	struct sample *sample = sample_in_progress();
	struct cpython_walk *walk = array_entry(MAP(PY_WALK), 0);

	_Static_assert(MAX_PYTHON_KEY_WORDS == KEY_BLOCKS * KEY_BLOCK_WORDS, "room for the keys");
	return sample && walk ? read_thread_keys(walk->keys, sample->walk.thread_pointer) : 0;
}

/* Says whether the walk's state has frames by the walk's layout. */
int cpython_try_layout(void)
{
	struct sample *sample = sample_in_progress();
	struct cpython_walk *walk = array_entry(MAP(PY_WALK), 0);

	if (!sample || !walk)
		return false;
	walk->frame = innermost_frame(sample, walk);
	BARRIER();
	return leads_to_code(walk);
}

/* Says whether the walk's candidate is the thread's state, and has frames. */
int cpython_try_state(void)
{
	struct sample *sample = sample_in_progress();
	struct cpython_walk *walk = array_entry(MAP(PY_WALK), 0);

	if (!sample || !walk || !READ_USER(walk->state, STATE_BYTES, walk->candidate))
		return false;
#pragma nounroll
	for (u32 i = 0; i < MAX_PYTHON_LAYOUTS; i++) {
		struct cpython_layout *python = array_entry(MAP(PY_LAYOUTS), i);

		if (!python || !python->minor)
			break;
		if (!is_own(sample, OF_STATE(walk, python->thread_id)) ||
		    OF_STATE(walk, python->thread_never_null) < LOWEST_ADDRESS)
			continue;
		walk->has_state = 1;
		walk->layout = *python;
		if (CALL(cpython_try_layout))
			return true;
	}
	return false;
}

int cpython_begin(void)
{
	struct sample *sample = sample_in_progress();
	struct config *config = sample ? config_of(sample->header.map_set) : NULL;
	struct cpython_walk *walk = array_entry(MAP(PY_WALK), 0);
	u64 process;

	if (!config || !walk)
		return false;
	process = mix(mix(sample->header.start_ns, sample->header.pid), sample->header.exec_count);
	/* With the seed, so that a new table of stacks is sent the code objects afresh too. */
	walk->salt = mix(config->seed, process);
	walk->file = -1;
	walk->found = walk->sent_bytes = walk->links = 0;
	walk->code.minor = walk->layout.minor;
	return true;
}

static __always_inline bool end_chain(struct sample *sample, struct cpython_walk *walk, u32 flags)
{
	if (walk->found)
		add_runtime_frame(sample, walk->held_code, walk->held_position | FLAGS(flags));
	return false;
}

/* Says whether the chain goes on. A frame's flags depend on what follows it and not on the depth
 * wanted, so that the first frames hash alike for every policy. */
static __always_inline bool follow_link(struct sample *sample, struct cpython_walk *walk)
{
	struct cpython_layout *python = &walk->layout;
	u64 code, instruction, flags = python->minor << PYTHON_MINOR_SHIFT;

	if (walk->links++ >= MAX_LINKS)
		return end_chain(sample, walk, 0);
	if (!walk->frame)
		return end_chain(sample, walk, RUNTIME_OUTERMOST);
	if (!read_link(walk, walk->frame))
		return end_chain(sample, walk, RUNTIME_CALLER_LOST);
	walk->frame = MEMBER(u64, walk, python->frame_previous);
	if (is_call_from_c(walk)) {
		walk->held_position |= FLAGS(RUNTIME_CALLED_FROM_C);
		return true;
	}
	if (walk->found >= sample->depth_wanted || walk->found >= MAX_RUNTIME_FRAMES)
		return end_chain(sample, walk, 0);

	code = code_of_link(walk);
	instruction = MEMBER(u64, walk, python->frame_instruction);
	if (python->minor == 10) {
		instruction *= 2;
		flags |= RUNTIME_CALLED_FROM_C;
	} else {
		/* The instructions follow the fixed part of the code object. */
		instruction -= code + python->code_size;
		if (python->minor == 11)
			flags |= MEMBER(u8, walk, python->frame_entry) & RUNTIME_CALLED_FROM_C;
	}
	walk->next_position = FLAGS(flags) | (u32)instruction;
	BARRIER();
	/* Nothing can be trusted beyond a frame that is not one. */
	if (!(code = identify_code(sample, walk, code)))
		return end_chain(sample, walk, RUNTIME_CALLER_LOST);
	BARRIER();

	if (walk->found++)
		add_runtime_frame(sample, walk->held_code, walk->held_position);
	walk->held_code = code;
	walk->held_position = walk->next_position;
	return true;
}

int cpython_follow(void)
{
	struct sample *sample = sample_in_progress();
	struct cpython_walk *walk = array_entry(MAP(PY_WALK), 0);

	if (!sample || !walk)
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

/* An interpreter that seldom runs, or has yet to start, is known to the agent before a look finds it. */
static __always_inline bool was_pointed_out(struct sample *sample)
{
	return bpf_map_lookup_elem(MAP(PY_PROCESSES), process_of(sample));
}

int cpython_unwind(void)
{
	struct sample *sample = sample_in_progress();
	struct cpython_walk *walk = array_entry(MAP(PY_WALK), 0);
	u64 words = (u32)CALL(cpython_read_keys);
	bool has_frames = false;

	if (!sample || !walk)
		return false;
	walk->has_state = 0;
#pragma nounroll
	for (u32 i = 0; i < MAX_PYTHON_KEY_WORDS && i < words && !has_frames; i++) {
		walk->candidate = walk->keys[i];
		has_frames = walk->candidate >= LOWEST_ADDRESS && CALL(cpython_try_state);
		OPAQUE(words);
	}
	if (!has_frames || !CALL(cpython_begin))
		return walk->has_state || was_pointed_out(sample);
	for (u32 i = 0; i <= MAX_LINKS / LINKS_PER_CALL && CALL(cpython_follow); i++)
		;
	return true;
}
