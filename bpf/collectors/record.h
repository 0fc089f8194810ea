/* Sending a stack to the agent once, and counting it by its id from then on. */
#pragma once
#include "collectors/record_shared.h"
#include "include/config.h"
#include "include/ring.h"
#include "include/task.h"

/* Sends the stack unless the agent has it. */
static __always_inline bool send_stack(struct sample *sample)
{
	struct stack_header *header = &sample->header;
	u64 id = header->stack_id, words, wake;
	u32 sent = 1;
	void *ring;

	if (bpf_map_lookup_elem(MAP(SENT), &id))
		return true;
	if (!(ring = ring_of(header->map_set)))
		return false;
	if (sample->kept_hash)
		CALL(send_kept_stack);
	read_name(header);
	wake = waking_for(ring, sample->announce);
	words = sample->words;
	OPAQUE(words);
	if (words > MAX_STACK_WORDS ||
	    bpf_ringbuf_output(ring, header, sizeof(*header) + words * sizeof(u64), wake))
		return false;
	bpf_map_update_elem(MAP(SENT), &id, &sent, BPF_ANY);
	return true;
}

static __always_inline void ask_to_be_read(u32 map_set, u32 index, struct policy_config *policy)
{
	struct filling_notice notice = {RECORD_FILLING, map_set, index};

	if (notify(map_set, &notice, sizeof(notice)))
		policy->wake_at = 0;
}

static __always_inline u64 *add_count(void *counts, struct count_key *key, u32 map_set, u32 index,
				      struct policy_config *policy)
{
	u64 zero = 0;

	/* Another CPU may add the same stack first; the lookup then finds its entry. */
	if (!bpf_map_update_elem(counts, key, &zero, BPF_NOEXIST))
		__sync_fetch_and_add(&policy->held, 1);
	if (policy->wake_at && policy->held >= policy->wake_at)
		ask_to_be_read(map_set, index, policy);
	return bpf_map_lookup_elem(counts, key);
}
