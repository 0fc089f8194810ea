/* Leaving a frame that has no row, without skipping a caller.
 *
 * The frame pointer leads to the caller only if it is this frame's own. In a prologue, an epilogue
 * or a function without a frame, it is an outer frame's, and the return address lies between the
 * two pointers. So the step is taken if nothing there looks like one. Otherwise the instructions
 * must show the way, or the walk ends.
 *
 * Generated code is chained: it sets up a frame before it calls. Its frames are full of old return
 * addresses, so only two things are doubted. One is the leaf. The other is a frame of HotSpot's
 * interpreter, since that JVM's compiled code leaves the frame pointer alone unless told to keep
 * it. Such code saves a copy of it next to its return address.
 *
 * Two compilers bend the chain. .NET gives a small method no frame though it calls, and Erlang calls
 * into its VM on another stack than the one that its frames are on. */
#include "unwind/walk.h"

#if defined(HAVE_BTF) && defined(FLEETPROF_X86_64)

#include "unwind/mappings.h"
#include "unwind/saved_registers.h"

/* A register that points further above the stack pointer than this is not a frame pointer. */
#define MAX_FRAME_BYTES (8 << 20)
#define MAX_SEARCHED_WORDS 48
#define MAX_FRAMELESS_WORDS 12
#define LOWEST_CODE (1 << 16)
#define ADDRESS_BITS 47

/* Whether the walk's `word` is an address of code. Where the agent has yet to hear of the process,
 * that is left to a late walk. */
int is_code(void)
{
	struct sample *sample = sample_in_progress();
	struct walk *walk;
	u64 length;

	if (!sample)
		return false;
	walk = &sample->walk;
	if (walk->word < LOWEST_CODE || walk->word >> ADDRESS_BITS)
		return false;
	if (walk->word - walk->mapping.start < walk->mapping.length)
		return true;
	walk->key.address = __builtin_bswap64(walk->word);
	walk->mapping.length = 0;
	enter_known_mapping(sample, walk, walk->word);
	length = walk->mapping.length;
	walk->mapping.length = 0;
	if (length == NO_PAGE)
		note_lack(sample, walk);
	return length != 0;
}

static __always_inline bool is_code_at(struct walk *walk, u64 at)
{
	return !read_stack(walk, &walk->word, 1, at) || CALL(is_code);
}

/* The second word is an interpreted method's stack pointer while it calls, or the address that the
 * stub which enters Java code has called. */
static __always_inline bool is_hotspots_frame(struct walk *walk)
{
	return may_be_hotspots_frame(walk) && read_stack(walk, &walk->word, 1, walk->fp - 16) &&
	       (walk->word - walk->sp < walk->fp - walk->sp || CALL(is_code));
}

/* Whether a return address may lie below the frame pointer. */
int is_frame_in_doubt(void)
{
	struct sample *sample = sample_in_progress();
	struct walk *walk;

	if (!sample)
		return true;
	walk = &sample->walk;
	if (walk->ahead.is_chained && !is_hotspots_frame(walk))
		return false;
	walk->cfa = walk->sp;
	walk->word = 0;
#pragma nounroll
	for (u32 i = 0; i < MAX_SEARCHED_WORDS; i++) {
		bool is_suspect;

		AFRESH(sample);
		walk = &sample->walk;
		if (walk->cfa >= walk->fp)
			return false;
		is_suspect = !walk->ahead.is_chained || walk->word == walk->fp;
		if (!read_stack(walk, &walk->word, 1, walk->cfa) || (is_suspect && CALL(is_code)))
			return true;
		walk->cfa += 8;
	}
	return !sample->walk.ahead.is_chained;
}

/* Whether a return address lies where a small caller without a frame would have its own. The stack
 * is aligned at a call, so that is at an odd word. */
int may_lack_frame(void)
{
	struct sample *sample = sample_in_progress();
	struct walk *walk;

	if (!sample)
		return false;
#pragma nounroll
	for (u32 word = 1; word < MAX_FRAMELESS_WORDS; word += 2) {
		AFRESH(sample);
		walk = &sample->walk;
		if (walk->sp + 8 * word >= walk->fp || !read_stack(walk, &walk->word, 1, walk->sp + 8 * word))
			return false;
		if (CALL(is_code))
			return true;
	}
	return false;
}

/* Whether the frame pointer leads to a frame elsewhere: to a return address, and to a frame just
 * beyond that one. */
static __always_inline bool is_on_another_stack(struct walk *walk)
{
	return !(walk->fp & 7) && read_stack(walk, &walk->word, 1, walk->fp) &&
	       walk->word - walk->fp - 16 <= MAX_FRAME_BYTES &&
	       read_stack(walk, &walk->word, 1, walk->fp + 8) && CALL(is_code);
}

static __always_inline bool take_way(struct sample *sample, struct walk *walk, struct way_out *way)
{
	walk->in_chain = walk->ahead.is_chained;
	walk->after_call = 1;
	walk->fp_at = way->fp_at;
	walk->cfa = way->return_at ? way->return_at + 8 : walk->sp;
	walk->ip = way->return_at ? user_u64(way->return_at) : way->address;
	return walk->ip || end_walk(sample, STOPPED(walk->guessed_for));
}

static __always_inline bool take_frame(struct sample *sample, struct walk *walk)
{
	walk->ahead.way = (struct way_out){WAY_BY_FRAME, walk->fp + 8, 0, walk->fp};
	return take_way(sample, walk, &walk->ahead.way);
}

/* A late walk mostly lacks the code, but has what read_leaf_ahead found. That took any call for
 * the sign of a frame. */
static __always_inline void find_way(struct sample *sample, struct walk *walk,
				     struct look_ahead *ahead)
{
	struct way_out *kept = &walk->leaf.way;

	if (IS_LATE && sample->user_frames == 1 && ahead->is_chained && kept->kind != WAY_UNKNOWN &&
	    !(ahead->passes_calls && kept->fp_at == walk->fp)) {
		ahead->way = *kept;
		return;
	}
	CALL(read_ahead);
	if (sample->user_frames == 1)
		*kept = ahead->way;
}

/* Whether what was read ahead holds. */
static __always_inline bool has_way(struct walk *walk, struct way_out *way)
{
	if (way->kind == WAY_BY_FRAME)
		return way->fp_at - walk->sp <= MAX_FRAME_BYTES;
	if (way->kind != WAY_PERHAPS_WITHOUT_FRAME)
		return way->kind == WAY_WITHOUT_FRAME;
	walk->word = way->return_at ? user_u64(way->return_at) : way->address;
	return CALL(is_code);
}

/* What looked like a return address may be an old one, so only the code itself can prove it. */
static __always_inline bool proves_frameless(struct walk *walk, struct look_ahead *ahead)
{
	ahead->passes_calls = 1;
	ahead->most_steps = 2 * FEW_STEPS;
	CALL(read_ahead);
	return ahead->way.kind == WAY_WITHOUT_FRAME && !ahead->way.fp_at &&
	       ahead->way.return_at < walk->fp && read_stack(walk, &walk->word, 1, ahead->way.return_at) &&
	       CALL(is_code);
}

/* For a frame that has no row, and is not plainly within a chain. Says whether the walk goes on. */
int leave_by_guess(void)
{
	struct sample *sample = sample_in_progress();
	struct look_ahead *ahead;
	struct walk *walk;
	bool has_fp, is_leaf;

	if (!sample)
		return false;
	walk = &sample->walk;
	ahead = &walk->ahead;
	has_fp = !(walk->fp & 7) && walk->fp - walk->sp <= MAX_FRAME_BYTES;
	is_leaf = !calls_from_interrupt(sample);
	if (!has_fp && !is_leaf) {
		if (!is_of_unknown_compiler(walk) || !is_on_another_stack(walk))
			return end_walk(sample, STOPPED(walk->guessed_for));
		return take_frame(sample, walk);
	}
	ahead->passes_calls = !has_fp || CALL(is_frame_in_doubt);
	BARRIER();
	if (ahead->passes_calls || (is_leaf && ahead->is_chained)) {
		bool is_in_doubt = ahead->passes_calls || (walk->sp != walk->fp && is_code_at(walk, walk->sp));

		ahead->most_steps = is_in_doubt ? MANY_STEPS : FEW_STEPS;
		find_way(sample, walk, ahead);
		if (has_way(walk, &ahead->way))
			return take_way(sample, walk, &ahead->way);
		if (!has_fp)
			return end_walk(sample, STOPPED(walk->guessed_for));
		if (is_in_doubt || ahead->way.kind == WAY_MOVING)
			return end_walk(sample, STOPPED(STOP_UNCERTAIN_CALLER));
	} else if (is_of_unknown_compiler(walk) && CALL(may_lack_frame) && proves_frameless(walk, ahead)) {
		return take_way(sample, walk, &ahead->way);
	}
	return take_frame(sample, walk);
}

/* For a stack that is being kept: a late walk can't read the leaf's code. */
int read_leaf_ahead(void)
{
	struct sample *sample = sample_in_progress();
	struct walk *walk;

	if (!sample)
		return 0;
	walk = &sample->walk;
	walk->ahead.is_chained = 1;
	walk->ahead.passes_calls = 0;
	walk->ahead.most_steps = MANY_STEPS / 2;
	CALL(read_ahead);
	walk->leaf.way = walk->ahead.way;
	return 0;
}

#endif
