/* Reading Ruby's strings, arrays, symbols and classes.
 *
 * Each object's type is checked, since the collector may have moved it, or locked its page. What
 * can't be read sets the walk's `has_failed`, so that it never passes for what is not there. */
#pragma once
#include "include/memory.h"
#include "include/verifier.h"
#include "runtimes/ruby_shared.h"

#define RUBY_CLASS 2
#define RUBY_MODULE 3
/* A string whose text is a literal of the C source. */
#define STATIC_STRING (1 << 30 | RUBY_STRING)
#define STATIC_STRING_MASK (1 << 30 | RUBY_TYPE_MASK)
/* The VM's internal objects, whose kind is in the flags too. */
#define INTERNAL_MASK 0xf01f
#define INTERNAL(kind) ((kind) << 12 | 0x1a)
#define SPECIAL_VARIABLES INTERNAL(2)
#define METHOD_ENTRY INTERNAL(6)
#define INSTRUCTION_SEQUENCE INTERNAL(7)

/* The smallest slot of the heap, and the words of what it may hold. */
#define OBJECT_BYTES 40
enum { FLAGS_WORD, LENGTH_WORD = 2, TEXT_WORD, ELEMENTS_WORD };
#define EMBEDDED_ELEMENTS 16

/* An operator's ID is its serial number. No other ID is so low. */
#define OPERATOR_IDS 256
#define MAX_CLASS_VARIABLES 256
/* 3.1: the class's extension, that one's table of variables, and the table's words. */
#define CLASS_EXTENSION 24
#define EXTENSION_VARIABLES 8
enum { TABLE_BOUND_WORD = 5, TABLE_ENTRIES_WORD, TABLE_WORDS };
enum { ENTRY_KEY_WORD = 1, ENTRY_VALUE_WORD, ENTRY_WORDS };
/* 3.2: the class's array of variables, and the words of a shape. */
#define CLASS_VARIABLES 32
enum { SHAPE_NAME_WORD = 1, SHAPE_COUNT_WORD, SHAPE_PARENT_WORD, SHAPE_WORDS };
#define NO_SHAPE 0xffffffff

static __always_inline bool fail(struct ruby_walk *walk)
{
	walk->has_failed = 1;
	return false;
}

static __always_inline bool read_words(struct ruby_walk *walk, u32 words, u64 address)
{
	return READ_USER(walk->object, 8 * words, address) || fail(walk);
}

/* A read that fails leaves zeros. */
static __always_inline u64 word_at(struct ruby_walk *walk, u64 address)
{
	read_words(walk, 1, address);
	return walk->object[0];
}

/* Copies the start of an object, and returns its flags. */
static __always_inline u64 read_object(struct ruby_walk *walk, u64 object)
{
	read_words(walk, OBJECT_BYTES / 8, object);
	return walk->object[FLAGS_WORD];
}

static __always_inline u64 element_of(struct ruby_walk *walk, u64 array, u64 index)
{
	u64 flags = read_object(walk, array);
	u64 length = walk->object[LENGTH_WORD], elements = walk->object[ELEMENTS_WORD];

	if (flags & RUBY_ARRAY_EMBEDDED) {
		length = flags >> RUBY_ARRAY_LENGTH_SHIFT & walk->process.array_length_mask;
		elements = array + EMBEDDED_ELEMENTS;
	}
	if ((flags & RUBY_TYPE_MASK) != RUBY_ARRAY || index >= length)
		return fail(walk);
	return word_at(walk, elements + 8 * index);
}

/* The table of symbols is an array of arrays, which have a string and a symbol for each. */
static __always_inline u64 string_of_id(struct ruby_walk *walk, u64 id)
{
	u64 serial = id < OPERATOR_IDS ? id : id >> RUBY_ID_SHIFT;
	u64 part = element_of(walk, word_at(walk, walk->process.symbols), serial / RUBY_SYMBOLS_PER_ARRAY);

	return element_of(walk, part, serial % RUBY_SYMBOLS_PER_ARRAY * 2);
}

/* Copies the string `value` into the function's text number `wanted`. */
static __always_inline bool read_string(struct ruby_walk *walk)
{
	struct ruby_text *text = &walk->function.texts[index_below(walk->wanted, RUBY_TEXTS)];
	u64 flags = read_object(walk, walk->value), bytes, data;

	if ((flags & RUBY_TYPE_MASK) != RUBY_STRING)
		return fail(walk);
	bytes = walk->object[LENGTH_WORD];
	data = walk->value + walk->process.embedded_text;
	if (flags & RUBY_STRING_IN_HEAP)
		data = walk->object[TEXT_WORD];
	else if (walk->process.embedded_text == 8 * LENGTH_WORD)
		bytes = flags >> RUBY_STRING_LENGTH_SHIFT & 31;
	if (bytes >> 16)
		return fail(walk);
	text->length = bytes;
	OPAQUE(bytes);
	if (bytes > MAX_RUBY_TEXT_BYTES) {
		data += bytes - MAX_RUBY_TEXT_BYTES;
		bytes = MAX_RUBY_TEXT_BYTES;
	}
	if (!READ_USER(text->data, bytes, data))
		return fail(walk);
	text->bytes = bytes;
	return true;
}

static __always_inline bool copy_string(struct ruby_walk *walk, u32 text, u64 string)
{
	walk->value = string;
	walk->wanted = text;
	return CALL(ruby_copy_string);
}

static __always_inline u64 variable_in_table(struct ruby_walk *walk)
{
	u64 table = word_at(walk, word_at(walk, walk->value + CLASS_EXTENSION) + EXTENSION_VARIABLES);
	u64 count, entries;

	if (!table || !read_words(walk, TABLE_WORDS, table))
		return 0;
	count = walk->object[TABLE_BOUND_WORD];
	entries = walk->object[TABLE_ENTRIES_WORD];
#pragma nounroll
	for (u32 i = 0; i < MAX_CLASS_VARIABLES; i++) {
		OPAQUE(count);
		if (!count-- || !read_words(walk, ENTRY_WORDS, entries + 8 * ENTRY_WORDS * i))
			return 0;
		if (walk->object[ENTRY_KEY_WORD] == walk->wanted)
			return walk->object[ENTRY_VALUE_WORD];
	}
	return 0;
}

/* A shape adds one variable to those of its parent. */
static __always_inline u64 variable_by_shape(struct ruby_walk *walk)
{
	u64 shape = word_at(walk, walk->value) >> 32, index;

#pragma nounroll
	for (u32 i = 0; i < MAX_CLASS_VARIABLES; i++) {
		if (shape == NO_SHAPE ||
		    !read_words(walk, SHAPE_WORDS, walk->process.shapes + 8 * SHAPE_WORDS * shape))
			return 0;
		if (walk->object[SHAPE_NAME_WORD] == walk->wanted) {
			index = (u32)walk->object[SHAPE_COUNT_WORD] - 1;
			return word_at(walk, word_at(walk, walk->value + CLASS_VARIABLES) + 8 * index);
		}
		shape = walk->object[SHAPE_PARENT_WORD] >> 32;
	}
	return 0;
}

/* Replaces the class in `value` by its variable with the ID `wanted`, or by zero. */
static __always_inline int find_variable(struct ruby_walk *walk)
{
	walk->value = walk->process.shapes ? variable_by_shape(walk) : variable_in_table(walk);
	return 0;
}

/* What is a member of a class from 3.3 was a hidden variable before. */
static __always_inline u64 class_member(struct ruby_walk *walk, u64 class, u64 offset, u64 id)
{
	if (offset)
		return word_at(walk, class + offset);
	walk->value = class;
	walk->wanted = id;
	CALL(ruby_find_variable);
	return walk->value;
}

static __always_inline bool is_class(u64 flags)
{
	return (flags & RUBY_TYPE_MASK) == RUBY_CLASS || (flags & RUBY_TYPE_MASK) == RUBY_MODULE;
}
