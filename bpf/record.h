/* Recording one sample for one policy. Every way out adds one to exactly one ledger entry. */
#pragma once
#include "process.h"

/* Waking the agent costs more than a sample does, so that is kept for a process to be read and for
 * a ring that is a quarter full. */
static __always_inline u64 waking_for(void *ring, bool is_urgent)
{
	if (is_urgent ||
	    bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) > bpf_ringbuf_query(ring, BPF_RB_RING_SIZE) / 4)
		return BPF_RB_FORCE_WAKEUP;
	return BPF_RB_NO_WAKEUP;
}

/* Sends the stack unless the agent has it. */
static __always_inline bool send_stack(struct sample *sample)
{
	struct stack_header *header = &sample->header;
	u64 id = header->stack_id, frames, wake;
	u32 sent = 1;
	void *ring;

	if (bpf_map_lookup_elem(MAP(SENT), &id))
		return true;
	if (!(ring = array_entry(MAP(RINGS), header->side)))
		return false;
	read_name(header);
	wake = waking_for(ring, sample->announce);
	frames = (u64)header->kernel_frames + header->interpreted_words + header->user_frames;
	OPAQUE(frames);
	if (frames > MAX_FRAMES ||
	    bpf_ringbuf_output(ring, header, sizeof(*header) + frames * sizeof(u64), wake))
		return false;
	bpf_map_update_elem(MAP(SENT), &id, &sent, BPF_ANY);
	return true;
}

static __always_inline void ask_to_be_read(u32 side, u32 index, struct policy_config *policy)
{
	struct filling_notice notice = {.side = side, .policy = index};
	void *ring = array_entry(MAP(RINGS), side);

	if (ring && !bpf_ringbuf_output(ring, &notice, sizeof(notice), BPF_RB_FORCE_WAKEUP))
		policy->wake_at = 0;
}

static __always_inline u64 *add_count(void *counts, struct count_key *key, u32 side, u32 index,
				      struct policy_config *policy)
{
	u64 zero = 0;

	/* Another CPU may add the same stack first; the lookup then finds its entry. */
	if (!bpf_map_update_elem(counts, key, &zero, BPF_NOEXIST))
		__sync_fetch_and_add(&policy->held, 1);
	if (policy->wake_at && policy->held >= policy->wake_at)
		ask_to_be_read(side, index, policy);
	return bpf_map_lookup_elem(counts, key);
}

static __always_inline void count_stack(struct sample *sample, u32 index,
					struct policy_config *policy, struct policy_ledger *ledger)
{
	struct count_key key = {.stack_id = sample->header.stack_id, .policy = index};
	void *counts = array_entry(MAP(COUNTS), sample->header.side);
	u64 *count;

	if (!counts) {
		ledger->map_full++;
		return;
	}
	count = bpf_map_lookup_elem(counts, &key);
	if (!count && policy->held < policy->max_stacks) {
		if (!send_stack(sample)) {
			ledger->buffer_full++;
			return;
		}
		count = add_count(counts, &key, sample->header.side, index, policy);
	}
	if (!count) {
		ledger->map_full++;
		return;
	}
	__sync_fetch_and_add(count, 1);
	ledger->recorded++;
}

/* The stack itself goes once, as it does for counting, so a buffer holds many more samples. */
static __always_inline void stream_sample(void *ctx, struct sample *sample,
					  struct policy_config *policy, struct policy_ledger *ledger)
{
	u32 buffer = policy->first_buffer + bpf_get_smp_processor_id();
	struct stream_sample event = {
		.time_ns = sample->filtered_at_ns,
		.stack_id = sample->header.stack_id,
		.thread = sample->thread,
		.side = sample->header.side,
	};

	if (send_stack(sample) &&
	    !bpf_perf_event_output(ctx, MAP(BUFFERS), buffer, &event, sizeof(event)))
		ledger->recorded++;
	else
		ledger->buffer_full++;
}

/* An interpreter's frames have the depth to themselves. Returns the hash of those that are kept. */
static __always_inline u64 cut_interpreted(struct sample *sample, u64 depth)
{
	u64 frames = sample->header.interpreted_words / WORDS_PER_INTERPRETED_FRAME;
	/* min(), without a branch for the verifier to follow. */
	u64 is_over = (depth - frames) >> 63;

	OPAQUE(is_over);
	frames -= (frames - depth) * is_over;
	sample->header.interpreted_frames = frames;
	OPAQUE(frames);
	return sample->interpreted_hashes[frames & MAX_INTERPRETED_FRAMES];
}

/* Cuts the sample to what one policy asked for, and gives the result its id. Returns the share of
 * the unwinding time that the policy would have caused alone. */
static __always_inline u64 cut_for_policy(struct sample *sample, u32 depth, bool with_kernel,
					  bool only_sure)
{
	struct stack_header *header = &sample->header;
	u64 frames = sample->user_frames, spent_ns = sample->common_ns + sample->user_ns;
	u64 kernel_hash = sample->kernel_hash;
	u32 flags = sample->stop_flags;

	if (only_sure && sample->sure_frames) {
		frames = sample->sure_frames;
		flags = sample->sure_flags;
	}
	if (frames > depth) {
		frames = depth;
		flags = STACK_TRUNCATED | (flags & STACK_BY_TABLES);
	}
	if (frames < sample->user_frames)
		spent_ns = sample->common_ns + sample->user_ns * frames / sample->user_frames;
	if (with_kernel) {
		spent_ns += sample->kernel_ns;
	} else if (kernel_hash) {
		kernel_hash = 0;
		flags |= STACK_WITHOUT_KERNEL;
	}
	header->user_frames = frames;
	header->flags = flags;
	kernel_hash ^= cut_interpreted(sample, depth);
	OPAQUE(frames);
	if (frames <= MAX_USER_FRAMES)
		header->stack_id = mix(mix(sample->hashes[frames], kernel_hash),
				       flags & ~STACK_WITHOUT_KERNEL);
	return spent_ns;
}
