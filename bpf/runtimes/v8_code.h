/* From an address in compiled code to its Code object.
 *
 * A function's own `code` is of no use: a frame may run older code, or code made for one loop. But
 * the instructions follow a header that points to their Code, which points back. So the search goes
 * backwards from the address. Where it ended is remembered only as a hint, since code is freed and
 * moved: new code that covers an address always overwrites the old header first. */
#pragma once
#include "runtimes/v8_objects.h"

#define CODE_ALIGNMENT 64
#define SEARCHED_BYTES (8 * V8_SEARCHED_WORDS)
#define HEADERS_PER_SEARCH (SEARCHED_BYTES / CODE_ALIGNMENT)
/* V8 compiles no function that would be longer. */
#define MAX_CODE_BYTES (1 << 20)
/* A thread is interrupted anywhere, so addresses that differ only in these bits share a hint. */
#define LEAF_BITS 9

/* Whether the walk's `code` is that of the header before `code_start`, and holds the address. */
static __always_inline int read_code(struct sample *sample, struct v8_walk *v8)
{
	struct walk *walk = &sample->walk;
	struct v8_layout *layout = &v8->build.layout;

	if (!READ_USER(v8->object, CODE_BYTES, v8->code - 1) ||
	    MEMBER(u64, v8, V8_CODE_START) != v8->code_start ||
	    MEMBER(u64, v8, V8_CODE_STREAM) != v8->code_start - layout->stream_bytes + 1 ||
	    walk->ip - walk->after_call - v8->code_start >= MEMBER(u32, v8, layout->code_size))
		return false;
	v8->code_kind = MEMBER(u32, v8, layout->code_flags) & V8_CODE_KIND_MASK;
	v8->code_data = MEMBER(u64, v8, layout->code_data);
	return true;
}

/* Tries each start from `code_start` back to `searched_at`, whose bytes have been copied. */
static __always_inline bool try_starts(struct v8_walk *v8)
{
#pragma nounroll
	for (u32 i = 0; i < HEADERS_PER_SEARCH; i++) {
		u64 at;

		AFRESH(v8);
		at = v8->code_start - v8->build.layout.stream_bytes + V8_STREAM_CODE;
		if (at < v8->searched_at)
			break;
		v8->code = v8->searched[index_below((at - v8->searched_at) / 8, V8_SEARCHED_WORDS)];
		/* Constants in instructions are seldom that large. */
		if (is_object(v8->code) && v8->code >> 16 && CALL(v8_read_code))
			return true;
		v8->code_start -= CODE_ALIGNMENT;
	}
	return false;
}

enum { NOT_YET, FOUND, NOWHERE };

/* Searches the block that holds the header of `code_start`. A block lies within one page. */
static __always_inline int search_block(struct sample *sample, struct v8_walk *v8)
{
	v8->searched_at = (v8->code_start - 1) & -SEARCHED_BYTES;
	if (!READ_USER(v8->searched, SEARCHED_BYTES, v8->searched_at))
		return NOWHERE;
	return try_starts(v8) ? FOUND : NOT_YET;
}

static __always_inline u64 key_of_site(struct walk *walk, struct v8_walk *v8)
{
	return mix(v8->build.salt, walk->after_call ? walk->ip : walk->ip >> LEAF_BITS);
}

/* Sets `code_start` by the hint, and `code` if that is baseline code. Otherwise each is zero. */
static __always_inline void recall_site(struct walk *walk, struct v8_walk *v8)
{
	u64 key = key_of_site(walk, v8);
	volatile struct v8_site *site = array_entry(MAP(V8_SITES), key % V8_SITES_KEPT);

	v8->code_start = site ? site->start : 0;
	v8->code = site ? site->baseline : 0;
	if (!site || site->check != mix(key + v8->code_start, v8->code))
		v8->code_start = v8->code = 0;
}

static __always_inline void remember_site(struct walk *walk, struct v8_walk *v8)
{
	u64 key = key_of_site(walk, v8);
	u64 baseline = v8->code_kind == v8->build.layout.baseline_kind ? v8->code : 0;
	struct v8_site *site = array_entry(MAP(V8_SITES), key % V8_SITES_KEPT);

	if (site)
		*site = (struct v8_site){mix(key + v8->code_start, baseline), v8->code_start, baseline};
}

/* Whether the code that begins at `code_start` still holds the address. */
static __always_inline bool is_hint_right(struct v8_walk *v8)
{
	if (!v8->code_start)
		return false;
	v8->code = user_u64(v8->code_start - v8->build.layout.stream_bytes + V8_STREAM_CODE);
	return is_object(v8->code) && CALL(v8_read_code);
}

/* Sets the walk's `code` and what follows it, or else makes `code` zero. */
static __always_inline void find_code(struct walk *walk, struct v8_walk *v8)
{
	int outcome = NOT_YET;

	if (is_hint_right(v8))
		return;
	v8->code_start = (walk->ip - walk->after_call) & -CODE_ALIGNMENT;
#pragma nounroll
	for (u32 i = 0; i < MAX_CODE_BYTES / SEARCHED_BYTES && outcome == NOT_YET; i++)
		outcome = CALL(v8_search_block);
	if (outcome == FOUND)
		remember_site(walk, v8);
	else
		v8->code = 0;
}
