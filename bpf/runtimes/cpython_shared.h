/* What cpython.c and the agent share. */
#pragma once
#include "include/records_shared.h"
#include "unwind/handover_shared.h"

/* A frame is two words: the id of its code object, and its position. The low half of a position is
 * the instruction's offset in bytes, and the high half has the flags of a chain's links.
 * Above those is the minor version whose layout the frame was read by. */
#define PYTHON_MINOR_SHIFT 8

#define MAX_PYTHON_LAYOUTS 8
#define MAX_PYTHON_KEY_WORDS 256
#define MAX_PYTHON_THREADS 1024
#define MAX_PYTHON_TEXT_BYTES 256
/* With room for the zeros that make a text a whole number of blocks to hash. */
#define PYTHON_TEXT_ROOM 320
#define MAX_PYTHON_LINES_BYTES 16384

/* The same in every version. */
#define PYTHON_OBJECT_TYPE 8
#define PYTHON_OBJECT_LENGTH 16
#define PYTHON_TYPE_SIZE 32
#define PYTHON_BYTES_DATA 32
#define PYTHON_TEXT_STATE 32
#define PYTHON_TEXT_KIND_BITS 28
#define PYTHON_TEXT_COMPACT_BIT 32
#define PYTHON_TEXT_ASCII_BIT 64
#define PYTHON_THREAD_NEXT 8
#define PYTHON_THREAD_INTERPRETER 16
/* Before 3.12, which is where it is needed. */
#define PYTHON_INTERPRETER_NEXT 0

/* One version's, which the agent's layouts.py describes. Unused ones come last, and are zero. */
struct cpython_layout {
	u32 minor;
	u32 runtime_interpreters;
	u32 interpreter_runtime;
	u32 interpreter_threads;
	u32 thread_id;
	u32 thread_never_null;
	u32 thread_frame;
	u32 cframe_frame;
	u32 frame_bytes;
	u32 frame_previous;
	u32 frame_code;
	u32 frame_instruction;
	u32 frame_entry;
	u32 entry_owner;
	u32 code_size;
	u32 code_name;
	u32 code_file;
	u32 code_lines;
	u32 code_first_line;
	u32 code_version;
	u32 ascii_data;
	u32 compact_data;
};

struct cpython_text {
	u32 bytes;
	/* Of a character: 1, 2 or 4 bytes. Zero when the text could not be read. */
	u32 width;
	u32 was_cut;
	u32 unused;
	char data[PYTHON_TEXT_ROOM];
};

/* The content of a RECORD_RUNTIME, which is sent once for each code object. Its line table follows. */
struct cpython_code {
	u32 minor;
	u32 first_line;
	struct cpython_text name;
	struct cpython_text file;
};

/* Per-CPU room for the sample in progress. Counters are kept here so that the verifier, which does
 * not look into maps, sees each turn of a loop start alike. */
struct cpython_walk {
	struct cpython_layout layout;
	/* What is being tried as the thread's state, and whether anything has looked like one. */
	u64 candidate;
	u64 has_state;
	u64 salt;
	u64 frame;
	u64 code_type;
	u64 file;
	u64 file_hash;
	/* The latest frame. It is held back until its caller is known, which its flags depend on. */
	u64 held_code;
	u64 held_position;
	u64 next_position;
	u32 found;
	u32 sent_bytes;
	u32 links;
	u32 unused;
	char state[256];
	char object[256];
	u64 keys[MAX_PYTHON_KEY_WORDS];
	struct runtime_record record;
	struct cpython_code code;
	char lines[MAX_PYTHON_LINES_BYTES];
};
