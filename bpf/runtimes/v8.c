/* V8's frames. They are on the native stack and chained by frame pointers, so this is called at each
 * one in the builtins or in an isolate's compiled code. */
#include "include/config.h"
#include "runtimes/v8_interrupted.h"

#define NO_BUILTIN (~0ULL)

static __always_inline int begin_process(struct sample *sample, struct v8_walk *v8)
{
	struct config *config = config_of(sample->header.map_set);
	struct v8_process *process;

	if (!config)
		return false;
	v8->build.builtins.bytes = v8->space.bytes = 0;
	if (!(process = bpf_map_lookup_elem(MAP(V8_PROCESSES), &sample->walk.adopted)))
		return false;
	v8->build = process->build;
	v8->space = process->spaces[0];
	/* With the seed, so that a new table of stacks is sent the records afresh too. */
	v8->salt = mix(config->seed, v8->build.salt);
	v8->stamp = mix(v8->stamp, v8->salt);
	v8->stack_bytes = v8->script = v8->next_is_guessed = 0;
	return true;
}

/* A range that the walker hands over may span several spaces, and other code between them. */
static __always_inline int enter_space(struct sample *sample, struct v8_walk *v8)
{
	struct v8_process *process;
	u64 address;

	if (!v8->build.builtins.bytes ||
	    !(process = bpf_map_lookup_elem(MAP(V8_PROCESSES), &sample->walk.adopted)))
		return false;
	address = sample->walk.ip - sample->walk.after_call;
#pragma nounroll
	for (u32 i = 0; i < MAX_V8_SPACES && process->spaces[i].bytes; i++) {
		if (address - process->spaces[i].start < process->spaces[i].bytes) {
			v8->space = process->spaces[i];
			return true;
		}
	}
	return false;
}

/* Says whether the frame's address is V8's, and sets the walk's `builtin`. */
static __always_inline bool locate(struct walk *walk, struct v8_walk *v8)
{
	u64 address = walk->ip - walk->after_call;

	if ((v8->builtin = address - v8->build.builtins.start) < v8->build.builtins.bytes)
		return true;
	if (address - v8->space.start >= v8->space.bytes && !CALL(v8_enter_space))
		return false;
	v8->builtin = address - v8->space.start - v8->space.builtins_at;
	if (v8->builtin >= v8->build.builtins.bytes)
		v8->builtin = NO_BUILTIN;
	return true;
}

static __always_inline bool is_javascript_frame(struct walk *walk, struct v8_walk *v8)
{
	return is_object(slot_of(walk, v8, SLOT_CONTEXT)) && is_object(v8->function);
}

static __always_inline void add_words(struct sample *sample, struct v8_walk *v8, bool was_read)
{
	if (!was_read)
		v8->words[0] = v8->words[1] = V8_UNREAD;
	add_runtime_frame(sample, v8->words[0], v8->words[1]);
}

/* For a builtin whose frame has been read. That frame may be a JavaScript function's, on which the
 * builtin runs. */
static __always_inline int add_builtin(struct sample *sample, struct v8_walk *v8)
{
	struct walk *walk = &sample->walk;
	struct v8_builtins *builtins = &v8->build.builtins;
	bool is_interpreter;

	is_interpreter = is_within(&builtins->interpreter, v8->builtin) ||
			 v8->builtin >= builtins->first_handler;
	if (is_interpreter && is_javascript_frame(walk, v8)) {
		add_words(sample, v8, read_interpreted(walk, v8));
		return 0;
	}
	add_runtime_frame(sample, V8_BUILTIN, v8->builtin);
	if (is_javascript_frame(walk, v8) && read_somewhere(v8))
		add_words(sample, v8, true);
	return 0;
}

/* For compiled code that is no JavaScript function. All but a regular expression's is left to a
 * perf map. */
static __always_inline void add_stub(struct sample *sample, struct walk *walk, struct v8_walk *v8)
{
	if (slot_of(walk, v8, SLOT_CONTEXT) == 2 * v8->build.layout.regexp_frame)
		add_runtime_frame(sample, V8_REGEXP, 0);
}

/* For the walk's `code`, which is zero if none was found. */
static __always_inline int add_compiled(struct sample *sample, struct v8_walk *v8)
{
	add_words(sample, v8, (v8->code && read_compiled(&sample->walk, v8)) || read_somewhere(v8));
	return 0;
}

/* For compiled code whose frame has been read. Recursion repeats frames, and within one walk the
 * same address and function are the same frame. */
static __always_inline void add_caller(struct sample *sample, struct walk *walk, struct v8_walk *v8)
{
	u64 key = mix(mix(v8->stamp, walk->ip), v8->function);
	struct v8_recent_frame *recent = &v8->recent[index_below(key, V8_RECENT_FRAMES)];

	if (recent->key == key) {
		add_runtime_frame(sample, recent->words[0], recent->words[1]);
		return;
	}
	recall_site(walk, v8);
	if (v8->code && !walk->has_moved_on && read_baseline(walk, v8)) {
		add_words(sample, v8, true);
	} else {
		find_code(walk, v8);
		CALL(v8_add_compiled);
		/* The copy of the interpreter's entry has one address for all of a function's calls. */
		if (v8->record.kind != V8_BASELINE && v8->record.kind != V8_OPTIMIZED)
			return;
	}
	*recent = (struct v8_recent_frame){key, {v8->words[0], v8->words[1]}};
}

static __always_inline int return_by_frame(struct sample *sample, struct walk *walk, struct v8_walk *v8)
{
	u64 ip = slot_of(walk, v8, SLOT_RETURN);

	if (!ip)
		return give_up(sample);
	return return_to(walk, ip, walk->fp + 16, slot_of(walk, v8, SLOT_CALLER));
}

static __always_inline bool enter_frame(struct walk *walk, struct v8_walk *v8)
{
	if (!read_frame(walk, v8))
		return false;
	v8->function = slot_of(walk, v8, SLOT_FUNCTION);
	return true;
}

/* For the frame that was interrupted. If `has_frame`, that has been read. */
static __always_inline void add_interrupted(struct sample *sample, struct walk *walk,
					    struct v8_walk *v8, bool has_frame)
{
	if (is_in_prologue(v8)) {
		v8->function = callee(walk);
		add_words(sample, v8, !walk->has_moved_on && read_somewhere(v8));
	} else if (v8->builtin != NO_BUILTIN) {
		if (has_frame)
			CALL(v8_add_builtin);
		else
			add_runtime_frame(sample, V8_BUILTIN, v8->builtin);
	} else if (v8->code && v8->code_kind >= v8->build.layout.baseline_kind) {
		if (!has_frame || !is_javascript_frame(walk, v8))
			v8->function = callee(walk);
		CALL(v8_add_compiled);
	} else if (v8->code && v8->code_kind == v8->build.layout.regexp_kind) {
		add_runtime_frame(sample, V8_REGEXP, 0);
	} else if (has_frame && is_javascript_frame(walk, v8)) {
		CALL(v8_add_compiled);
	}
}

static __always_inline int leave_interrupted(struct sample *sample, struct walk *walk,
					     struct v8_walk *v8)
{
	struct way_out *way = &walk->ahead.way;

	v8->code = 0;
	if (v8->builtin == NO_BUILTIN) {
		recall_site(walk, v8);
		find_code(walk, v8);
	}
	BARRIER();
	find_way(sample, walk, v8);
	if (way->kind != WAY_BY_FRAME) {
		add_interrupted(sample, walk, v8, false);
		if (!way->address)
			return give_up(sample);
		/* Where the address is in a register, the two frames must still differ in their sp. */
		return return_to(walk, way->address, way->return_at ? way->return_at + 8 : walk->sp - 8,
				 way->fp_at ? user_u64(way->fp_at) : walk->fp);
	}
	walk->fp = way->fp_at ?: walk->fp;
	if (!enter_frame(walk, v8)) {
		add_interrupted(sample, walk, v8, false);
		return give_up(sample);
	}
	add_interrupted(sample, walk, v8, true);
	return return_by_frame(sample, walk, v8);
}

static __always_inline int unwind_frame(struct sample *sample, struct v8_walk *v8)
{
	struct walk *walk = &sample->walk;

	if (sample->walk.has_ended)
		return 0;
	if (walk->is_first_turn)
		CALL(v8_begin_process);
	v8->is_guessed = v8->next_is_guessed;
	v8->next_is_guessed = 0;
	if (!locate(walk, v8))
		return 0;
	frame_pointer_of(walk);
	BARRIER();
	if (!walk->after_call)
		return leave_interrupted(sample, walk, v8);
	/* The deoptimizer takes frames off the stack while it makes their successors. */
	if (!enter_frame(walk, v8)) {
		if (v8->builtin != NO_BUILTIN)
			add_runtime_frame(sample, V8_BUILTIN, v8->builtin);
		return give_up(sample);
	}
	BARRIER();
	if (v8->builtin != NO_BUILTIN)
		CALL(v8_add_builtin);
	else if (is_javascript_frame(walk, v8))
		add_caller(sample, walk, v8);
	else
		add_stub(sample, walk, v8);
	BARRIER();
	return return_by_frame(sample, walk, v8);
}

/* The verifier checks each of these once, wherever it is called. BCC finds them only in this file. */
#define RUN(function) ({ \
	struct sample *sample = sample_in_progress(); \
	struct v8_walk *v8 = array_entry(MAP(V8_WALK), 0); \
	sample && v8 ? function(sample, v8) : 0; \
})

int v8_give_id(void) { return RUN(give_id); }
int v8_read_code(void) { return RUN(read_code); }
int v8_search_block(void) { return RUN(search_block); }
int v8_read_unoptimized(void) { return RUN(read_unoptimized); }
int v8_is_code_of_frame(void) { return RUN(is_code_of_frame); }
int v8_settle_way(void) { return RUN(settle_way); }
int v8_begin_process(void) { return RUN(begin_process); }
int v8_enter_space(void) { return RUN(enter_space); }
int v8_add_builtin(void) { return RUN(add_builtin); }
int v8_add_compiled(void) { return RUN(add_compiled); }
int v8_unwind(void) { return RUN(unwind_frame); }
