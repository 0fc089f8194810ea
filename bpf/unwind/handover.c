/* The walker's half of handover.h, for runtimes whose frames are on the native stack. It is linked
 * with the node's first, so a node that has none pays nothing. */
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
	if (!(owners = bpf_map_lookup_elem(MAP(CODE_RANGES), process_of(sample))))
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
	walk->in_chain = 0;
	walk->hops += at_most(walk->cfa, walk->sp);
	find_owner(walk);
	return finish_step(sample, walk, STOP_UNREADABLE_STACK) ? WAS_UNWOUND : HAS_ENDED;
}

int finish_runtimes(void)
{
	struct sample *sample = sample_in_progress();

	if (!sample)
		return 0;
	sample->walk.has_ended = 1;
	for (u32 runtime = 1; runtime <= MAX_RUNTIMES; runtime++) {
		if (sample->walk.owners.runtimes >> runtime & 1)
			hand_over(&sample->walk, runtime);
	}
	return 0;
}
