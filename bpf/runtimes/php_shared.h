/* What php.c and the agent share. */
#pragma once
#include "include/records_shared.h"

/* A frame is two words: the id of its function, which is zero if that has no name to be read, and
 * its position. The low half of a position is the line. The high half has RUNTIME_ flags, and these. */
/* A generator that waits in a `yield from`. Several in a row come outermost first. */
#define PHP_IS_DELEGATING 512
/* No function: the native frame is in code from opcache's JIT compiler, or from PCRE's. */
#define PHP_IS_COMPILED 1024
#define PHP_IS_REGEX 2048

#define MAX_PHP_TEXT_BYTES 256
#define PHP_TEXT_WORDS 32
#define PHP_FUNCTION_ROOM 256
#define PHP_LOOP_CALLERS 3
#define PHP_RECENT_FUNCTIONS 64
#define PHP_RECENT_IDS 1024
#define PHP_KNOWN_CALLS 8192
#define PHP_BLOCK_WORDS 256
/* With room for a frame that the verifier takes to begin at the last word. */
#define PHP_BLOCK_ROOM 264

/* The same in every version. */
#define PHP_FRAME_OPLINE 0
#define PHP_FRAME_FUNCTION 24
#define PHP_FRAME_THIS 32
#define PHP_FRAME_INFO 40
#define PHP_FRAME_PREVIOUS 48
#define PHP_FRAME_WORDS 7
#define PHP_INFO_OBJECT 8
#define PHP_INFO_TOP 131072
#define PHP_FUNCTION_TYPE 0
#define PHP_FUNCTION_FLAGS 4
#define PHP_FUNCTION_NAME 8
#define PHP_FUNCTION_CLASS 16
#define PHP_TYPE_INTERNAL 1
#define PHP_TYPE_USER 2
#define PHP_TYPE_EVAL 4
#define PHP_CLASS_NAME 8
#define PHP_OPLINE_BYTES 32
#define PHP_OPLINE_LINE 24
#define PHP_STRING_HASH 8
#define PHP_STRING_LENGTH 16
#define PHP_STRING_DATA 24
#define PHP_SAPI_REQUEST_TIME 440

/* One version's, which the agent's layouts.py describes. */
struct php_layout {
	u32 globals_bailout;
	u32 globals_frame;
	u32 function_opcode_count;
	u32 function_opcodes;
	u32 function_file;
	u32 function_first_line;
	u32 generator_frame;
	u32 generator_parent;
	u32 transient_flags;
	u32 unused;
};

struct php_code {
	u64 start;
	u64 bytes;
};

/* What it takes to leave the code of opcache's JIT compiler. */
struct php_jit {
	struct php_code buffer;
	/* The part of a stub that has saved all registers on leaving a trace, and the room they take. */
	struct php_code exit;
	u64 exit_frame_bytes;
	/* Under the hybrid VM: a return address in execute_ex, and that function's frame, with the
	 * address that it returns to. The size is zero if it is not known. */
	u64 loop;
	u64 loop_frame_bytes;
	/* The functions that the next return address on the stack is expected in. */
	struct php_code callers[PHP_LOOP_CALLERS];
};

struct php_process {
	/* Of executor_globals and of sapi_globals. In a thread-safe build, of their offsets among a
	 * thread's resources. */
	u64 globals;
	u64 sapi_globals;
	u32 is_thread_safe;
	/* One more than the place in struct registers of the one that the VM keeps the opline in. */
	u32 opline_register;
	struct php_layout layout;
	struct php_jit jit;
};

struct php_text {
	u32 bytes;
	u32 was_cut;
	char data[MAX_PHP_TEXT_BYTES];
};

/* The content of a RECORD_RUNTIME, which is sent once for each function. A text may be empty. */
struct php_function {
	u64 first_line;
	struct php_text name;
	struct php_text class_name;
	struct php_text file;
};

/* A function that the sample in progress has met, if it has that sample's serial number. */
struct php_seen {
	u64 address;
	u64 serial;
	u64 id;
	u64 opcodes;
	u64 opcode_bytes;
	u32 first_line;
	u16 type;
	/* The agent has it, and it stays at its address until the request ends. */
	u16 is_lasting;
	/* The last opline that was met in it, and its line. */
	u64 opline;
	u64 line;
};

/* A call that an earlier sample has met. CPUs share these with no lock, so `check` covers the rest. */
struct php_known_call {
	u64 check;
	u64 id;
	u64 line;
};

/* A string, or the class that it names, and what tells its content from another's. */
struct php_known_text {
	u64 address;
	u64 string;
	u64 key;
};

/* Per-CPU room for the sample in progress. */
struct php_walk {
	struct php_layout layout;
	u64 serial;
	u64 salt;
	u64 globals;
	u64 sapi_globals;
	/* Differs for each request of each thread. Zero if nothing tells this one from the last. */
	u64 request;
	u64 frame;
	/* The next generator to show, where the chain has a placeholder for some. */
	u64 generator;
	/* What may be the innermost frame's opline. */
	u64 live_opline;
	/* The latest frame. It is held back until its caller is known, which its flags depend on. */
	u64 held_id;
	u64 held_position;
	u64 next_flags;
	u32 found;
	u32 links;
	u64 link[PHP_FRAME_WORDS];
	/* The part of the VM's stack that was last read. */
	u64 block_at;
	u64 block[PHP_BLOCK_ROOM];
	/* The frame in hand. */
	u64 next_id;
	u64 next_line;
	/* The function in hand. */
	u64 id;
	u64 string;
	u64 key;
	struct php_known_text class_name;
	struct php_known_text file;
	char object[PHP_FUNCTION_ROOM];
	u64 text[PHP_TEXT_WORDS];
	struct runtime_record record;
	struct php_function function;
	struct php_seen seen[PHP_RECENT_FUNCTIONS];
	/* Some that the agent has been sent, by their low bits: cheaper than the map of all. */
	u64 sent[PHP_RECENT_IDS];
	u64 keys[256];
};
