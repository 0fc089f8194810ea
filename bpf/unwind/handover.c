/* The walker's half of handover.h, for runtimes whose frames are on the native stack. It is linked
 * with the node's first, so a node that has none pays nothing. */
#include "include/task.h"
#include "unwind/handover.h"

/* The linker gives each tag its function. */
static __always_inline int hand_over(struct walk *walk, u32 runtime)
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

static __always_inline u64 of_memory(u64 offset)
{
	return member_of(RUNNING, member_of(RUNNING, address_of(RUNNING), TASK_MM), offset);
}

/* A late walk waits until its process has an entry of its own. */
static __always_inline struct code_ranges *find_entry(struct sample *sample, struct adopted_key *key)
{
	struct code_ranges *entry;

	*key = (struct adopted_key){sample->header.pid, sample->header.start_stack};
	sample->walk.program_shift = sample->walk.is_adopted = 0;
	if (!key->pid || !key->start_stack)
		return NULL;
	if ((entry = bpf_map_lookup_elem(MAP(CODE_RANGES), key)) || IS_LATE)
		return entry;
	key->pid = 0;
	key->program = ((of_memory(MM_END_CODE) - of_memory(MM_START_CODE)) << 32) +
		       of_memory(MM_END_DATA) - of_memory(MM_START_DATA);
	if ((entry = bpf_map_lookup_elem(MAP(CODE_RANGES), key)))
		return entry;
	key->start_stack = 0;
	key->cgroup_id = sample->header.cgroup_id;
	if ((entry = bpf_map_lookup_elem(MAP(CODE_RANGES), key)))
		sample->walk.program_shift = of_memory(MM_START_CODE) - entry->program_start;
	return entry;
}

int find_runtimes(void)
{
	struct sample *sample = sample_in_progress();
	struct code_ranges *owners;
	struct walk *walk;

	if (!sample)
		return false;
	walk = &sample->walk;
	if (!(owners = find_entry(sample, &walk->adopted)))
		return false;
	walk->owners = *owners;
	walk->is_adopted = at_most(1, walk->adopted.pid);
	walk->begun = walk->has_ended = 0;
	find_owner(walk);
	return true;
}

int offer_to_runtime(void)
{
	struct sample *sample = sample_in_progress();
	struct walk *walk;
	u64 address;
	int outcome;

	if (!sample)
		return HAS_ENDED;
	walk = &sample->walk;
	/* The agent takes one from every address but the leaf's. A signal interrupts no call. */
	address = walk->ip + (sample->user_frames && !walk->after_call);
	if (!(outcome = hand_over(walk, walk->owner)))
		return UNWIND_NATIVELY;
	add_frame(sample, address);
	if (outcome == GAVE_UP)
		return HAS_ENDED;
	if (!walk->ip) {
		end_walk(sample, STACK_REACHED_NULL);
		return HAS_ENDED;
	}
	walk->in_chain = 0;
	walk->hops += at_most(walk->cfa, walk->sp);
	if (!find_owner(walk) && !(IS_LATE | walk->lacks_table | sample->sure_frames))
		walk->resumption = (struct resumption){sample->user_frames, walk->ip, walk->cfa, walk->fp};
	return finish_step(sample, walk, STOP_UNREADABLE_STACK) ? WAS_UNWOUND : HAS_ENDED;
}

int finish_runtimes(void)
{
	struct sample *sample = sample_in_progress();

	if (!sample)
		return 0;
	for (u32 runtime = 1; runtime <= MAX_RUNTIMES; runtime++) {
		if (sample->walk.owners.runtimes >> runtime & 1)
			hand_over(&sample->walk, runtime);
	}
	return 0;
}
