/* Following a fiber's array of control frames.
 *
 * The thread-local ruby_current_ec leads to the running fiber's, also while the thread has released
 * the GVL. Control frames and their environments lie close together, and are read many at a time. */
#pragma once
#include "include/config.h"
#include "runtimes/ruby_functions.h"

#define FRAMES_PER_BATCH 16
#define MAX_FRAME_BYTES 64
#define WINDOW_BYTES (8 * RUBY_STACK_WINDOW_WORDS)
/* Where the thread pointer has the vector of TLS blocks, with glibc and with musl. */
#define TLS_VECTOR 8
/* More than the frame of a fiber's entry takes. */
#define ENTRY_FRAME_BYTES 4096

enum { CONTEXT_STACK_WORD, CONTEXT_SIZE_WORD, CONTEXT_CFP_WORD, CONTEXT_TAG_WORD, CONTEXT_WORDS };
enum { FRAME_PC_WORD, FRAME_ISEQ_WORD = 2, FRAME_ENV_WORD = 4 };
/* The loop that runs this frame returns when it does. */
#define FRAME_FINISHES 0x20

#define FLAGS(flags) ((u64)(flags) << 32)

/* What follow_link says. */
enum { CHAIN_ENDS, CHAIN_GOES_ON, NEEDS_DESCRIPTION };

/* While a thread changes fibers, its context is one's and its native stack another's. A context's
 * innermost setjmp tag is on its own. */
static __always_inline bool is_on_walked_stack(struct sample *sample, u64 tag)
{
	struct walk *native = &sample->walk;

	if (!(sample->stop_flags & STACK_REACHED_NULL) || native->hops || !sample->by_tables)
		return true;
	return tag >= REGISTERS(native)->sp && tag < native->sp + ENTRY_FRAME_BYTES;
}

/* Says whether the thread has control frames. */
static __always_inline bool begin_chain(struct sample *sample, struct ruby_walk *walk)
{
	struct config *config = config_of(sample->header.map_set);
	u64 base = sample->walk.thread_pointer;

	if (!config)
		return false;
	if (walk->process.context_block)
		base = word_at(walk, word_at(walk, base + TLS_VECTOR) + walk->process.context_block);
	if (!read_words(walk, CONTEXT_WORDS, word_at(walk, base + walk->process.context_offset)))
		return false;
	walk->stack = walk->object[CONTEXT_STACK_WORD];
	walk->cfp = walk->object[CONTEXT_CFP_WORD];
	walk->cfp_end = walk->stack + 8 * walk->object[CONTEXT_SIZE_WORD];
	if (walk->cfp <= walk->stack || walk->cfp >= walk->cfp_end ||
	    (walk->cfp_end - walk->cfp) % walk->process.frame_bytes)
		return false;
	/* With the seed, so that a new table of stacks is sent the functions afresh too. */
	walk->salt = mix(mix(mix(config->seed, sample->header.start_ns), sample->header.pid),
			 sample->header.exec_count);
	walk->serial++;
	walk->found = walk->sent_bytes = walk->batch_at = walk->window_at = 0;
	return is_on_walked_stack(sample, walk->object[CONTEXT_TAG_WORD]);
}

/* Gives the next control frame, with the start of its caller's behind it. */
static __always_inline u64 *read_frame(struct ruby_walk *walk)
{
	u64 size = walk->process.frame_bytes, into = walk->cfp - walk->batch_at, bytes;

	if (into >= FRAMES_PER_BATCH * size) {
		bytes = walk->cfp_end - walk->cfp;
		OPAQUE(bytes);
		if (bytes > sizeof(walk->batch))
			bytes = sizeof(walk->batch);
		if (!READ_USER(walk->batch, bytes, walk->cfp))
			return NULL;
		walk->batch_at = walk->cfp;
		into = 0;
	}
	walk->cfp += size;
	return walk->batch + index_below(into / 8, FRAMES_PER_BATCH * MAX_FRAME_BYTES / 8);
}

/* A caller's environment lies below its callee's, unless a closure has taken it to the heap. */
static __always_inline bool read_env(struct ruby_walk *walk, u64 env)
{
	u64 first = env - 8 * ENV_FLAGS, at = (first - walk->window_at) / 8;

	if (at > RUBY_STACK_WINDOW_WORDS - ENV_FLAGS - 1) {
		at = RUBY_STACK_WINDOW_WORDS - ENV_FLAGS - 1;
		if (first - walk->stack - 8 * at >= walk->cfp_end - walk->stack)
			return READ_USER(walk->env, sizeof(walk->env), first);
		walk->window_at = first - 8 * at;
		if (!READ_USER(walk->window, WINDOW_BYTES, walk->window_at)) {
			walk->window_at = 0;
			return READ_USER(walk->env, sizeof(walk->env), first);
		}
	}
#pragma unroll
	for (u32 i = 0; i <= ENV_FLAGS; i++)
		walk->env[i] = walk->window[index_below(at + i, RUBY_STACK_WINDOW_WORDS)];
	return true;
}

/* Ruby's own backtraces leave these out too. An empty top frame runs an extension's Init. */
static __always_inline bool is_hidden(struct ruby_walk *walk)
{
	u64 kind = FRAME_KIND(walk->frame_flags);

	return kind == C_BLOCK_FRAME || kind == DUMMY_FRAME || (kind == TOP_FRAME && !walk->pc);
}

static __always_inline int end_chain(struct sample *sample, struct ruby_walk *walk, u32 flags)
{
	if (walk->found)
		add_runtime_frame(sample, walk->held_id, walk->held_position | FLAGS(flags));
	return CHAIN_ENDS;
}

static __always_inline struct ruby_recent_frame *recent_of(struct ruby_walk *walk)
{
	return array_entry(MAP(RUBY_RECENT), walk->key % RUBY_RECENT_FRAMES);
}

/* While the collector compacts, it locks the pages of live objects too. A frame whose objects can't
 * be read is then what it was in an earlier sample, if all its addresses are the same. */
static __always_inline int hold_frame(struct sample *sample, struct ruby_walk *walk)
{
	struct ruby_recent_frame *recent = recent_of(walk);

	if (!recent)
		return CHAIN_ENDS;
	if (walk->id) {
		*recent = (struct ruby_recent_frame){walk->key, walk->id, walk->pc, walk->serial};
	} else if (recent->key == walk->key) {
		walk->id = recent->id;
		walk->pc = recent->pc;
	}
	if (walk->found++)
		add_runtime_frame(sample, walk->held_id, walk->held_position);
	walk->held_id = walk->id;
	walk->held_position = walk->id ? (u32)walk->pc : 0;
	if (walk->frame_flags & FRAME_FINISHES)
		walk->held_position |= FLAGS(RUNTIME_CALLED_FROM_C);
	return CHAIN_GOES_ON;
}

/* All the addresses that a frame's function follows from. A C function has few, so its caller's
 * program counter is among them. */
static __always_inline u64 key_of(struct ruby_walk *walk, u64 callers_pc)
{
	u64 key = mix(mix(walk->salt, walk->env[ENV_METHOD]), walk->iseq);

	key = mix(key, walk->iseq ? walk->pc : callers_pc);
	return walk->frame_flags & ENV_IS_LOCAL ? key : mix(key, walk->env[ENV_PARENT]);
}

/* Takes one control frame. The last of them is a dummy. */
static __always_inline int follow_link(struct sample *sample, struct ruby_walk *walk)
{
	struct ruby_recent_frame *recent;
	u64 *frame;

	if (walk->cfp + walk->process.frame_bytes >= walk->cfp_end)
		return end_chain(sample, walk, RUNTIME_OUTERMOST);
	if (!(frame = read_frame(walk)) || !read_env(walk, frame[FRAME_ENV_WORD]) ||
	    !(walk->env[ENV_FLAGS] & 1))
		return end_chain(sample, walk, RUNTIME_CALLER_LOST);
	walk->frame_flags = walk->env[ENV_FLAGS];
	walk->pc = frame[FRAME_PC_WORD];
	walk->iseq = frame[FRAME_ISEQ_WORD];
	if (is_hidden(walk))
		return CHAIN_GOES_ON;
	if (walk->found >= sample->depth_wanted || walk->found >= MAX_RUNTIME_FRAMES)
		return end_chain(sample, walk, 0);
	if (FRAME_KIND(walk->frame_flags) == C_FRAME)
		walk->pc = walk->iseq = 0;
	BARRIER();
	walk->key = key_of(walk, frame[index_below(walk->process.frame_bytes / 8, 16)]);
	BARRIER();
	recent = recent_of(walk);
	if (recent && recent->key == walk->key && recent->walk == walk->serial) {
		walk->id = 0;
		return hold_frame(sample, walk);
	}
	CALL(ruby_identify);
	if (walk->has_failed)
		walk->id = 0;
	else if (walk->is_transient || !was_sent(walk))
		return NEEDS_DESCRIPTION;
	BARRIER();
	return hold_frame(sample, walk);
}
