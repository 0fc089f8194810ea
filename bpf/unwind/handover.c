/* The walker's half of handover.h. It is linked with the node's first runtime, so a node that has
 * none pays nothing. */
#include "unwind/handover.h"

/* Says whether the runtime has found the caller. The linker gives each tag its function. */
static __always_inline bool hand_over(struct walk *walk, u32 runtime)
{
	walk->owner = runtime;
	walk->is_first_turn = ~walk->begun >> runtime & 1;
	walk->begun |= 1 << runtime;
	switch (runtime) {
	case 1: return CALL(runtime_1);
	case 2: return CALL(runtime_2);
	case 3: return CALL(runtime_3);
	case 4: return CALL(runtime_4);
	case 5: return CALL(runtime_5);
	case 6: return CALL(runtime_6);
	case 7: return CALL(runtime_7);
	}
	return false;
}

int find_runtimes(void)
{
	struct sample *sample = sample_in_progress();
	struct code_ranges *owners;
	struct walk *walk;

	if (!sample)
		return false;
	walk = &sample->walk;
	walk->process = (struct process_key){sample->header.pid, sample->header.start_ns,
					     sample->header.exec_count, sample->header.start_stack};
	if (!(owners = bpf_map_lookup_elem(MAP(CODE_RANGES), &walk->process)))
		return false;
	walk->owners = *owners;
	walk->begun = walk->has_ended = 0;
	find_owner(walk);
	return true;
}

int offer_to_runtime(void)
{
	struct sample *sample = sample_in_progress();
	struct walk *walk;
	u64 address;

	if (!sample)
		return HAS_ENDED;
	walk = &sample->walk;
	/* The agent takes one from every address but the leaf's. A signal interrupts no call. */
	address = walk->ip + (sample->user_frames && !walk->after_call);
	if (!hand_over(walk, walk->owner))
		return UNWIND_NATIVELY;
	add_frame(sample, address);
	if (!walk->ip) {
		end_walk(sample, STACK_REACHED_NULL);
		return HAS_ENDED;
	}
	walk->in_chain = walk->at_clone = 0;
	walk->hops += at_most(walk->cfa, walk->sp);
	find_owner(walk);
	return finish_step(sample, walk, STOP_UNREADABLE_STACK) ? WAS_UNWOUND : HAS_ENDED;
}

int finish_runtimes(void)
{
	struct sample *sample = sample_in_progress();
	u64 at, bytes;

	if (!sample)
		return 0;
	sample->walk.has_ended = 1;
	for (u32 runtime = 1; runtime <= MAX_RUNTIMES; runtime++) {
		if (sample->walk.owners.runtimes >> runtime & 1)
			hand_over(&sample->walk, runtime);
	}
	at = sample->user_frames;
	bytes = (sample->runtime_frames & MAX_RUNTIME_FRAMES) * sizeof(struct runtime_frame);
	OPAQUE(at);
	/* The two may overlap. The helper copies upwards, and so reads each word before it is lost. */
	if (at <= MAX_USER_FRAMES)
		bpf_probe_read_kernel(user_frames_of(sample) + at, bytes, runtime_frames_of(sample));
	return 0;
}
