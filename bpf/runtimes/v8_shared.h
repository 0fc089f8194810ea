/* What v8.c and the agent share. */
#pragma once
#include "include/records_shared.h"

/* A frame is two words: what runs, and where in it. The first is one of these, or a record's id. */
#define V8_UNREAD 0
#define V8_REGEXP 1
/* Its second word is its offset among the builtins. */
#define V8_BUILTIN 2

/* The kinds of record, each with what its frames' second word is. */
#define V8_INTERPRETED 1 /* An offset from the tagged pointer to its bytecode, or zero. */
#define V8_BASELINE 2 /* An offset in its code, times two, plus one if it is a return address. */
#define V8_OPTIMIZED 3 /* The same. */
/* For a late walk that can't tell whose bytecode a frame has. The low half is as if interpreted,
 * and the high half the number of its arguments, with `this`. */
#define V8_BYTECODE 4

#define MAX_V8_SPACES 48
#define V8_SITES_KEPT 8192
#define V8_IDS_KEPT 8192
#define V8_RECENT_FRAMES 32
#define V8_STACK_WORDS 128
#define V8_SEARCHED_WORDS 256
#define V8_OBJECT_WORDS 16

/* The same in every version. */
#define V8_STREAM_CODE 8
#define V8_CODE_STREAM 32
#define V8_CODE_START 40
#define V8_CODE_KIND_MASK 15
#define V8_SHARED_DATA 8
#define V8_SCRIPT_ID 64
#define V8_VECTOR_SHARED 24
#define V8_ARRAY_LENGTH 8

/* One version's, which the agent's layouts.py describes. */
struct v8_layout {
	u32 function_shared;
	u32 shared_script;
	u32 shared_literal_id;
	u32 shared_unique_id;
	u32 stream_bytes;
	u32 code_data;
	u32 code_flags;
	u32 code_size;
	u32 deopt_serial;
	u32 deopt_shared;
	u32 shared_is_wrapped;
	u32 vector_slot;
	u32 baseline_kind;
	u32 regexp_frame;
	u32 regexp_kind;
	u32 unused;
};

/* A builtin that sets up a JavaScript function's frame, by offsets among the builtins. */
struct v8_prologue {
	u32 start;
	/* Of its push %rbp. */
	u32 push;
	u32 end;
	u32 unused;
};

struct v8_builtins {
	u64 start;
	u32 bytes;
	/* The interpreter's bytecode handlers come last. */
	u32 first_handler;
	struct v8_prologue interpreter;
	/* Up to the end of its usual path. */
	struct v8_prologue baseline;
};

/* Where an isolate puts the code that it compiles. */
struct v8_space {
	u64 start;
	u32 bytes;
	/* How far into it the isolate has its own copy of the builtins. `bytes` if it has none. */
	u32 builtins_at;
};

struct v8_build {
	/* Of the process that was adopted. One that it forks has its objects, and so its ids. */
	u64 pid;
	u64 salt;
	struct v8_layout layout;
	struct v8_builtins builtins;
};

struct v8_process {
	struct v8_build build;
	/* Unused ones come last, and have no bytes. */
	struct v8_space spaces[MAX_V8_SPACES];
};

/* The content of a RECORD_RUNTIME, which is sent once for each function and piece of code. */
struct v8_record {
	u32 pid;
	u32 kind;
	/* A SharedFunctionInfo, the Code of an optimized function, or a BytecodeArray. */
	u64 object;
	/* What tells it from any other that has had its address. */
	u64 serial;
};

/* The code in which an address was last found. CPUs share these, so `check` covers the rest. */
struct v8_site {
	u64 check;
	u64 start;
	/* Its Code, if that is baseline code. */
	u64 baseline;
};

struct v8_recent_frame {
	u64 key;
	u64 words[2];
};

/* Per-CPU room for the sample in progress. */
struct v8_walk {
	struct v8_build build;
	struct v8_space space;
	u64 salt;
	/* Differs in each walk. */
	u64 stamp;
	/* Of the frame's address among the builtins. Beyond their bytes if it is in none. */
	u64 builtin;
	/* Whether the frame in hand was reached by a guess at its return address, and the next. */
	u32 is_guessed;
	u32 next_is_guessed;

	/* The frame's JSFunction, and then what has been read of its SharedFunctionInfo. */
	u64 function;
	u64 shared;
	u64 shared_data;
	u64 script;
	u64 script_id;
	/* The Code that holds the frame's address. */
	u64 code;
	u64 code_start;
	u64 code_kind;
	u64 code_data;
	/* The frame's two words. */
	u64 words[2];

	u64 searched_at;
	u64 stack_at;
	u64 stack_bytes;
	struct runtime_record header;
	struct v8_record record;
	struct v8_recent_frame recent[V8_RECENT_FRAMES];
	u64 object[V8_OBJECT_WORDS];
	u64 stack[V8_STACK_WORDS];
	u64 searched[V8_SEARCHED_WORDS];
};
