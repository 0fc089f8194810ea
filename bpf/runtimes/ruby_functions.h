/* Giving each frame's function an id, and sending the agent its names and lines once.
 *
 * They are copied here, while the frame keeps them alive. An address is no id, since objects are
 * freed and moved. But each definition of a method has a serial number, and keeps its code and that
 * of its blocks alive. Code outside a method, or in an eval, is transient: only its content tells
 * it from what had its place before. */
#pragma once
#include "runtimes/ruby_objects.h"
#include "unwind/handover.h"

/* An environment ends in its method or lexical scope, its parent or block, and its flags. */
enum { ENV_METHOD, ENV_PARENT, ENV_FLAGS };
#define ENV_IS_LOCAL 2
#define FRAME_KIND(flags) ((flags) & 0x7fff0001)
#define METHOD_FRAME 0x11110001
#define TOP_FRAME 0x44440001
#define C_FRAME 0x55550001
#define C_BLOCK_FRAME 0x66660001
#define EVAL_FRAME 0x77770001
#define DUMMY_FRAME 0x79990001
#define MAX_NESTED_BLOCKS 24

enum { VARIABLES_METHOD_WORD = 1 };
enum { ENTRY_DEFINITION_WORD = 2, ENTRY_OWNER_WORD = 4 };
enum { DEFINITION_TYPE_WORD, DEFINITION_ID_WORD = 4, DEFINITION_SERIAL_WORD, DEFINITION_WORDS };
#define DEFINITION_TYPE_MASK 15
#define DEFINED_BY_BLOCK 4
enum { ISEQ_BODY_WORD = 2 };
enum { BODY_SIZE_WORD, BODY_CODE_WORD, BODY_PATH_WORD = 8, BODY_LABEL_WORD = 10, BODY_PLACE_WORD };
#define BODY_PLACE_WORDS 3
/* From the layout's `body_lines`. */
enum { LINES_ENTRIES_WORD, LINES_COUNT_WORD = 2, LINES_RANKS_WORD };

/* What is left over is sent with a later sample. */
#define MAX_BYTES_PER_SAMPLE (512 << 10)

static __always_inline u64 body_of(struct ruby_walk *walk)
{
	if ((read_object(walk, walk->iseq) & INTERNAL_MASK) != INSTRUCTION_SEQUENCE)
		return fail(walk);
	return walk->object[ISEQ_BODY_WORD];
}

/* Says whether the environment has a method entry, which is then the walk's object. */
static __always_inline bool has_method(struct ruby_walk *walk)
{
	u64 kind;

	if (!walk->env[ENV_METHOD])
		return false;
	kind = read_object(walk, walk->env[ENV_METHOD]) & INTERNAL_MASK;
	if (kind == SPECIAL_VARIABLES) {
		if (!walk->object[VARIABLES_METHOD_WORD])
			return false;
		kind = read_object(walk, walk->object[VARIABLES_METHOD_WORD]) & INTERNAL_MASK;
	}
	if ((kind & RUBY_TYPE_MASK) != INTERNAL(0))
		return fail(walk);
	return kind == METHOD_ENTRY;
}

/* A block's method is that of the nearest environment around it that has one. */
static __always_inline bool find_method(struct ruby_walk *walk)
{
	walk->function.flags = RUBY_DEFINED_BY_IT;
#pragma nounroll
	for (u32 i = 0; i < MAX_NESTED_BLOCKS; i++) {
		AFRESH(walk);
		walk->is_transient |= FRAME_KIND(walk->env[ENV_FLAGS]) == EVAL_FRAME;
		if (has_method(walk))
			return true;
		BARRIER();
		if (walk->env[ENV_FLAGS] & ENV_IS_LOCAL)
			return false;
		walk->function.flags = 0;
		if (!READ_USER(walk->env, sizeof(walk->env), (walk->env[ENV_PARENT] & ~3ULL) - 8 * ENV_FLAGS) ||
		    !(walk->env[ENV_FLAGS] & 1))
			return fail(walk);
	}
	return false;
}

/* Sets the walk's id, or for transient code the part of it that its method gives. */
static __always_inline int identify_function(struct ruby_walk *walk)
{
	u64 kind;

	walk->has_failed = walk->is_transient = walk->owner = walk->method_type = 0;
	walk->id = walk->salt;
	if (find_method(walk)) {
		walk->owner = walk->object[ENTRY_OWNER_WORD];
		read_words(walk, DEFINITION_WORDS, walk->object[ENTRY_DEFINITION_WORD]);
		walk->method_type = walk->object[DEFINITION_TYPE_WORD] & DEFINITION_TYPE_MASK;
		walk->method_id = walk->object[DEFINITION_ID_WORD];
		walk->id = mix(mix(walk->id, walk->object[DEFINITION_SERIAL_WORD]), walk->owner);
	}
	BARRIER();
	kind = FRAME_KIND(walk->frame_flags);
	if (kind == METHOD_FRAME || kind == C_FRAME) {
		walk->has_failed |= !walk->owner;
		walk->id = mix(walk->id, walk->iseq) | 1;
	} else if (!walk->owner || walk->is_transient) {
		walk->is_transient = 1;
	} else {
		/* One block may move to where another of its method was. Their bodies stay. */
		walk->id = mix(walk->id, body_of(walk)) | 1;
	}
	return 0;
}

static __always_inline void copy_label_and_path(struct ruby_walk *walk)
{
	u64 path;

	if (!READ_USER(walk->body, sizeof(walk->body), body_of(walk))) {
		fail(walk);
		return;
	}
	/* A forked child lacks the pages of Ruby's file that it has not used. The two labels that lie
	 * there, of a script and of a required file, are known by their lengths. */
	if (!copy_string(walk, RUBY_LABEL, walk->body[BODY_LABEL_WORD]) && !walk->owner)
		walk->has_failed = (walk->object[FLAGS_WORD] & STATIC_STRING_MASK) != STATIC_STRING;
	/* Where the real path differs, it is an array of both. */
	path = walk->body[BODY_PATH_WORD];
	if ((read_object(walk, path) & RUBY_TYPE_MASK) == RUBY_ARRAY)
		path = element_of(walk, path, 0);
	copy_string(walk, RUBY_PATH, path);
	walk->function.first_position = walk->body[BODY_CODE_WORD];
	walk->function.code_words = walk->body[BODY_SIZE_WORD] >> 32;
}

/* Mixes the function's text number `wanted` into the id. */
static __always_inline int hash_text(struct ruby_walk *walk)
{
	struct ruby_text *text = &walk->function.texts[index_below(walk->wanted, RUBY_TEXTS)];
	u64 left = text->bytes, id = mix(walk->id, text->length);

#pragma nounroll
	for (u32 i = 0; i < MAX_RUBY_TEXT_BYTES / 8; i++, left -= 8) {
		u64 word = ((u64 *)text->data)[i];

		OPAQUE(left);
		if (left < 8) {
			id = mix(id, word & ((1ULL << 8 * left) - 1));
			break;
		}
		id = mix(id, word);
	}
	walk->id = id;
	return 0;
}

/* No address goes into it, so a template that is compiled for each request stays one function. */
static __always_inline void identify_by_content(struct ruby_walk *walk)
{
	walk->wanted = RUBY_LABEL;
	CALL(ruby_hash_text);
	walk->wanted = RUBY_PATH;
	CALL(ruby_hash_text);
#pragma unroll
	for (u32 i = 0; i < BODY_PLACE_WORDS; i++)
		walk->id = mix(walk->id, walk->body[BODY_PLACE_WORD + i]);
	walk->id = mix(walk->id, walk->body[BODY_SIZE_WORD]) | 1;
	walk->pc -= walk->function.first_position;
	walk->function.first_position = 0;
}

/* An anonymous class has no name, nor has the singleton class of what is not a class. */
static __always_inline void copy_owner(struct ruby_walk *walk)
{
	struct ruby_process *ruby = &walk->process;
	u64 flags = read_object(walk, walk->owner), name;

	if (!is_class(flags)) {
		fail(walk);
		return;
	}
	if ((flags & RUBY_TYPE_MASK) == RUBY_CLASS && (flags & ruby->singleton_flag)) {
		walk->function.flags |= RUBY_SINGLETON;
		walk->owner = class_member(walk, walk->owner, ruby->class_attached, ruby->attached_id);
		if (!is_class(read_object(walk, walk->owner)))
			return;
	}
	name = class_member(walk, walk->owner, ruby->class_name, ruby->name_id);
	/* A name that has been taken away is nil. */
	if (name > 0xff)
		copy_string(walk, RUBY_OWNER, name);
}

/* Returns how many bytes the ranks and the lines take. */
static __always_inline u64 copy_tables(struct ruby_walk *walk)
{
	u64 *lines = walk->body + index_below(walk->process.body_lines / 8, 16);
	u64 words = walk->function.code_words, count = (u32)lines[LINES_COUNT_WORD];
	u64 ranks = 0, bytes = count * RUBY_LINE_ENTRY_BYTES;

	if (count > 1 && words < RUBY_FIRST_RANKS)
		ranks = (words + RUBY_RANKS_PER_WORD - 1) / RUBY_RANKS_PER_WORD * 8;
	else if (count > 1)
		ranks = RUBY_FIRST_RANKS / RUBY_RANKS_PER_WORD * 8 +
			(words - RUBY_FIRST_RANKS + RUBY_RANKS_PER_BLOCK - 1) / RUBY_RANKS_PER_BLOCK *
				RUBY_RANK_BLOCK_BYTES;
	OPAQUE(ranks);
	if (ranks > MAX_RUBY_RANK_BYTES)
		ranks = MAX_RUBY_RANK_BYTES;
	OPAQUE(bytes);
	if (bytes > MAX_RUBY_LINES_BYTES)
		bytes = MAX_RUBY_LINES_BYTES;
	if ((ranks && !READ_USER(walk->tables, ranks, lines[LINES_RANKS_WORD])) ||
	    !READ_USER(walk->tables + ranks, bytes, lines[LINES_ENTRIES_WORD]))
		return fail(walk);
	walk->function.rank_bytes = ranks;
	return ranks + bytes;
}

static __always_inline bool was_sent(struct ruby_walk *walk)
{
	return bpf_map_lookup_elem(MAP(SENT), &walk->id);
}

static __always_inline void send_function(struct sample *sample, struct ruby_walk *walk)
{
	u64 bytes = walk->iseq ? copy_tables(walk) : 0;
	void *ring;

	OPAQUE(bytes);
	if (bytes > RUBY_TABLES_BYTES || !(ring = ring_for_runtime(sample)))
		return;
	bytes += sizeof(walk->function);
	walk->sent_bytes += bytes;
	/* Tables that are not in memory now may be there the next time. */
	if (send_runtime_record(sample, ring, &walk->record, walk->id, bytes, false) && !walk->has_failed)
		bpf_map_update_elem(MAP(SENT), &walk->id, &walk->found, BPF_ANY);
}

/* For a function that has not been sent, or is transient. The id of that one is then whole, or zero. */
static __always_inline int describe(struct sample *sample, struct ruby_walk *walk)
{
#pragma unroll
	for (u32 i = 0; i < RUBY_TEXTS; i++)
		walk->function.texts[i].length = walk->function.texts[i].bytes = 0;
	walk->function.first_position = walk->function.code_words = walk->function.rank_bytes = 0;
	if (walk->iseq)
		copy_label_and_path(walk);
	BARRIER();
	if (walk->is_transient && walk->has_failed)
		return walk->id = 0;
	if (walk->is_transient) {
		identify_by_content(walk);
		if (was_sent(walk))
			return 0;
	}
	if (walk->sent_bytes > MAX_BYTES_PER_SAMPLE)
		return 0;
	if (walk->owner)
		copy_owner(walk);
	BARRIER();
	if (!walk->iseq || walk->method_type == DEFINED_BY_BLOCK)
		copy_string(walk, RUBY_METHOD, string_of_id(walk, walk->method_id));
	BARRIER();
	if (!walk->has_failed)
		send_function(sample, walk);
	return 0;
}
