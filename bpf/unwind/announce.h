/* When the agent must hear of a process's mappings. */
#pragma once
#include "include/task.h"

#define MIN_QUIET_NS 10000000ULL
#define MAX_QUIET_NS 4000000000ULL
/* Up to this age a process is not worth a page of mappings, nor waking the agent for. */
#define YOUNG_NS 100000000ULL
/* Between two announcements, of a process that is not restless. */
#define MAX_LISTINGS 16

#ifdef HAVE_VMA_TREE

static __always_inline bool is_young(struct stack_header *header)
{
	return bpf_ktime_get_boot_ns() + BOOTTIME_OFFSET_NS - header->start_ns < YOUNG_NS;
}

/* Sends the mappings of a process that is announced or has changed, ahead of its stack. Those of a
 * restless one are listed at every sample. Returns what then tells its stacks from earlier ones. */
static __always_inline u64 keep_listed(struct sample *sample, struct process_state *state, u64 shape)
{
	/* Others have no user frames, or can't be found by the agent. */
	bool is_wanted = shape && sample->header.pid;

	/* A young one is announced again if it lives on. */
	if (sample->announce && is_young(&sample->header)) {
		state->quiet_ns = YOUNG_NS;
		state->is_doubted = state->is_restless = 1;
		sample->announce = 0;
	}
	if (!is_wanted || !state->listings_left || (state->listed_shape == shape && !state->is_restless))
		return 0;
	state->listed_shape = shape;
	state->listings_left -= !state->is_restless;
	sample->listed_hash = state->listed_hash;
	if (!CALL(list_mappings)) {
		state->listings_left = 0;
		sample->announce = 1;
		return 0;
	}
	sample->is_listed = 1;
	state->listed_hash = sample->listed_hash;
	return state->is_restless ? sample->listed_hash : 0;
}

#endif

/* Decides whether the agent must be woken to read this process's mappings: when the process is
 * new, and when they have changed. One that keeps changing them is heard ever less often.
 * Returns the hash that all of its stack ids start from. */
static __always_inline u64 note_process(struct sample *sample, u64 seed, u64 now_ns)
{
	struct stack_header *header = &sample->header;
	struct process_state next = {
		.announced_ns = now_ns, .quiet_ns = MIN_QUIET_NS, .listings_left = MAX_LISTINGS};
	struct process_state *last;
	u64 key;

	next.shape = identify(header);
	key = mix(mix(mix(seed, header->pid), header->start_ns), header->exec_count);
	last = bpf_map_lookup_elem(MAP(PROCESSES), &key);
	sample->process_hash = key;
	sample->announce = 1;
	sample->has_changed = 0;
	sample->search = next.search;
	if (last) {
		s64 since_ns = now_ns - last->announced_ns;

		sample->search = last->search;
		next.search.found = last->search.found;
		if ((last->shape == next.shape && !last->is_doubted) ||
		    since_ns < (s64)last->quiet_ns) {
			sample->announce = 0;
			sample->has_changed = last->shape != next.shape;
			next.announced_ns = last->announced_ns;
		} else if (since_ns < 2 * MAX_QUIET_NS) {
			next.quiet_ns = last->quiet_ns << (last->quiet_ns < MAX_QUIET_NS / 2);
		}
	}
	if (sample->announce) {
		bpf_map_update_elem(MAP(PROCESSES), &key, &next, BPF_ANY);
		last = bpf_map_lookup_elem(MAP(PROCESSES), &key);
	}
#ifdef HAVE_VMA_TREE
	sample->is_listed = 0;
	if (last)
		key ^= keep_listed(sample, last, next.shape);
#endif
	header->announced_ns = next.announced_ns;
	return mix(key, next.announced_ns);
}

/* For a change of mappings that left their size as it was. */
static __always_inline void announce_again(struct sample *sample)
{
	struct process_state *last = bpf_map_lookup_elem(MAP(PROCESSES), &sample->process_hash);

	if (last)
		last->is_doubted = 1;
}
