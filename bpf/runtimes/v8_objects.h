/* Reading V8's objects and frames by the layout of the walk in progress. */
#pragma once
#include "runtimes/v8_shared.h"
#include "unwind/handover.h"

/* A frame's slots, in words from its frame pointer. Only JavaScript's have a context and what
 * follows it. Others have a small integer there, which gives their type. */
#define SLOT_RETURN 1
#define SLOT_CALLER 0
#define SLOT_CONTEXT -1
#define SLOT_FUNCTION -2
#define SLOT_ARGUMENTS -3
#define SLOT_BYTECODE -4
#define SLOT_BYTECODE_OFFSET -5
#define SLOTS_BELOW 6

#define SMI_SHIFT 32
/* Up to and including the last member that is read, in any version. */
#define SHARED_BYTES 72
#define CODE_BYTES 64
/* A register that points further above the stack pointer than this is not a frame pointer. */
#define MAX_FRAME_BYTES (8 << 20)

/* A member of the object that was last copied. */
#define MEMBER(type, v8, offset) \
	((type *)(v8)->object)[index_below((offset) / sizeof(type), 8 * V8_OBJECT_WORDS / sizeof(type))]

/* A pointer to an object is one more than its address. */
static __always_inline bool is_object(u64 word)
{
	return (word & (~0ULL << ADDRESS_BITS | 7)) == 1;
}

static __always_inline bool is_v8_code(struct v8_walk *v8, u64 address)
{
	return address - v8->space.start < v8->space.bytes ||
	       address - v8->build.builtins.start < v8->build.builtins.bytes;
}

static __always_inline u64 field_of(u64 object, u64 offset)
{
	return user_u64(object - 1 + offset);
}

/* Copies the frame's slots, and those of the next few with them. */
static __always_inline bool read_frame(struct walk *walk, struct v8_walk *v8)
{
	u64 from = walk->fp - 8 * SLOTS_BELOW, end = walk->fp + 8 * (SLOT_RETURN + 1);

	if ((walk->fp & 7) || walk->fp - walk->sp > MAX_FRAME_BYTES)
		return false;
	if (from < walk->sp)
		from = walk->sp & ~7ULL;
	if (from >= v8->stack_at && end <= v8->stack_at + v8->stack_bytes)
		return true;
	v8->stack_at = from;
	v8->stack_bytes = sizeof(v8->stack);
	if (READ_USER(v8->stack, sizeof(v8->stack), from))
		return true;
	/* The stack ends soon. */
	v8->stack_bytes = (end - from) & 0x7f;
	if (READ_USER(v8->stack, v8->stack_bytes & 0x7f, from))
		return true;
	v8->stack_bytes = 0;
	return false;
}

/* Of the frame that was last read. Zero for one that a prologue has yet to push. */
static __always_inline u64 slot_of(struct walk *walk, struct v8_walk *v8, s64 slot)
{
	u64 at = walk->fp + 8 * slot;

	return v8->stack[index_below((at - v8->stack_at) / 8, V8_STACK_WORDS)] & -at_most(walk->sp, at);
}

/* Reads the walk's `shared`, and makes it the record's object. Before V8 12 it has no id of its
 * own, but one within its script. */
static __always_inline bool read_shared(struct v8_walk *v8)
{
	struct v8_layout *layout;
	u64 script;

	if (!is_object(v8->shared) || !READ_USER(v8->object, SHARED_BYTES, v8->shared - 1))
		return false;
	layout = &v8->build.layout;
	/* That of a builtin is a small integer. */
	if (!is_object(v8->shared_data = MEMBER(u64, v8, V8_SHARED_DATA)))
		return false;
	v8->record.object = v8->shared;
	if (layout->shared_unique_id) {
		v8->record.serial = MEMBER(u32, v8, layout->shared_unique_id);
		return true;
	}
	if ((script = MEMBER(u64, v8, layout->shared_script)) != v8->script) {
		v8->script = 0;
		if (!READ_USER(&v8->script_id, sizeof(v8->script_id), script - 1 + V8_SCRIPT_ID))
			return false;
		v8->script = script;
	}
	v8->record.serial = v8->script_id + MEMBER(u32, v8, layout->shared_literal_id);
	return true;
}

/* Says whether the walk's `function` is one that has bytecode. */
static __always_inline bool read_function(struct v8_walk *v8)
{
	if (!is_object(v8->function))
		return false;
	v8->shared = field_of(v8->function, v8->build.layout.function_shared);
	return read_shared(v8);
}

/* Gives the frame the id of the walk's record, and sends that unless the agent has it. */
static __always_inline int give_id(struct sample *sample, struct v8_walk *v8)
{
	u32 sent = 1;
	u64 id, *known;
	void *ring;

	id = mix(mix(v8->salt + v8->record.kind, v8->record.object), v8->record.serial) | 1ULL << 63;
	v8->words[0] = id;
	/* It spares most frames the dearer look-up. */
	if (!(known = array_entry(MAP(V8_KNOWN_IDS), id % V8_IDS_KEPT)) || *known == id)
		return true;
	if (!bpf_map_lookup_elem(MAP(SENT), v8->words)) {
		v8->record.pid = v8->build.pid;
		if (!(ring = ring_for_runtime(sample)) ||
		    !send_runtime_record(sample, ring, &v8->header, id, sizeof(v8->record), true))
			return true;
		bpf_map_update_elem(MAP(SENT), v8->words, &sent, BPF_ANY);
	}
	*known = id;
	return true;
}

static __always_inline bool use_record(struct v8_walk *v8, u32 kind, u64 position)
{
	v8->record.kind = kind;
	v8->words[1] = position;
	return CALL(v8_give_id);
}
