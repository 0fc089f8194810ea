/* Telling the agent when it must read a process's mappings. */
#pragma once
#include "include/task.h"

#define MIN_QUIET_NS 10000000ULL
#define MAX_QUIET_NS 4000000000ULL

/* Decides whether the agent must be woken to read this process's mappings: when the process is
 * new, and when they have changed. One that keeps changing them is heard ever less often.
 * Returns the hash that all of its stack ids start from. */
static __always_inline u64 note_process(struct sample *sample, u64 seed, u64 now_ns)
{
	struct stack_header *header = &sample->header;
	struct process_state next = {.announced_ns = now_ns, .quiet_ns = MIN_QUIET_NS};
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
	if (sample->announce)
		bpf_map_update_elem(MAP(PROCESSES), &key, &next, BPF_ANY);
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
