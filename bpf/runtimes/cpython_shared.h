/* What cpython.c and the agent share. */
#pragma once
#include "include/records_shared.h"

/* A frame is two words: the id of its code object, and its position. The low half of a position is
 * the instruction's offset in bytes, and the high half has these flags. */
#define PYTHON_CALLED_FROM_C 1
#define PYTHON_OUTERMOST 2
#define PYTHON_CALLER_LOST 4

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
#define PYTHON_THREAD_PREVIOUS 0
#define PYTHON_THREAD_NEXT 8

/* Where one process has _PyRuntime, and its layout, which the agent's layouts.py describes. */
struct cpython_process {
	u64 runtime;
	u32 minor;
	u32 runtime_interpreters;
	u32 interpreter_next;
	u32 interpreter_threads;
	u32 thread_id;
	u32 thread_serial;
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

/* What the last search for a thread's PyThreadState found. */
struct cpython_thread {
	u64 state;
	/* The serial number of the interpreter's newest thread state at the time. */
	u64 newest;
	/* For a thread that has none: samples to pass before the next search, and after it. */
	u32 wait;
	u32 next_wait;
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
	struct cpython_process process;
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
	u32 is_done;
	u32 sent_bytes;
	u32 links;
	char object[256];
	struct runtime_record record;
	struct cpython_code code;
	char lines[MAX_PYTHON_LINES_BYTES];
};
