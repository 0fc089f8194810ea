/* What the parts of HotSpot's unwinder have in common. */
#pragma once
#include "runtimes/hotspot_shared.h"
#include "unwind/handover.h"

/* The agent has to read a JVM while it lives, but costs much to wake. */
#define WAKE_EVERY_NS 50000000ULL
#define YOUNG_NS 10000000000ULL

/* A member, from a copy of the start of its object. */
#define MEMBER_OF(type, copy, offset) \
	(*(type *)((copy) + (index_below(offset, sizeof(copy)) & -sizeof(type))))

static __always_inline struct hotspot_walk *java_in_progress(void)
{
	return array_entry(MAP(HOTSPOT_WALK), 0);
}

/* The body of a function that hands both to an inlined one. */
#define RUN(step)                                               \
	({                                                      \
		struct sample *sample = sample_in_progress();   \
		struct hotspot_walk *java = java_in_progress(); \
		sample && java ? step(sample, java) : 0;        \
	})

static __always_inline bool is_generated(struct hotspot_walk *java, u64 address)
{
	return address - java->vm.code_start < java->vm.code_bytes;
}

static __always_inline bool is_interpreter(struct hotspot_walk *java, u64 address)
{
	return address - java->vm.interpreter_start < java->vm.interpreter_bytes;
}

/* Zero where it can't be read. */
static __always_inline u64 stack_word(struct walk *walk, u64 at)
{
	return read_stack(walk, &walk->word, 1, at) ? walk->word : 0;
}

/* For a frame that ends at `sp` as all do: with the caller's frame pointer, and a return address. */
static __always_inline void take_frame_below(struct walk *walk, struct hotspot_walk *java, u64 sp)
{
	java->caller.sp = sp;
	java->caller.fp = stack_word(walk, sp - 16);
	java->caller.ip = stack_word(walk, sp - 8);
}

/* For a frame that has neither a name nor a caller. */
static __always_inline bool lose_frame(struct sample *sample)
{
	add_runtime_frame(sample, HOTSPOT_UNREAD, 0);
	return false;
}

static __always_inline u64 as_id(u64 hash)
{
	return hash | (HOTSPOT_HIDDEN + 1);
}

/* A late walk has none: it tells another table of stacks, and sees another time. */
static __always_inline struct hotspot_memo *memo_for(u64 key)
{
	return IS_LATE ? NULL : array_entry(MAP(HOTSPOT_MEMOS), key % HOTSPOT_MEMOS);
}

/* Sends the record, unless that has been done. Says whether the agent has it, or will. */
static __always_inline bool tell_agent(struct sample *sample, struct hotspot_walk *java, u64 id)
{
	u64 now_ns = sample->filtered_at_ns;
	bool is_urgent;
	u32 sent = 1;
	void *ring;

	if (bpf_map_lookup_elem(MAP(SENT), &id))
		return true;
	if (!(ring = ring_for_runtime(sample)))
		return false;
	is_urgent = now_ns - java->woke_agent_ns > WAKE_EVERY_NS ||
		    (now_ns - sample->header.start_ns < YOUNG_NS && now_ns != java->woke_agent_ns);
	if (is_urgent)
		java->woke_agent_ns = now_ns;
	java->record.pid = sample->header.pid;
	if (!send_runtime_record(sample, ring, &java->header, id, sizeof(java->record), is_urgent))
		return false;
	bpf_map_update_elem(MAP(SENT), &id, &sent, BPF_ANY);
	return true;
}
