/* What hotspot.c and the agent share.
 *
 * A frame is two words: an id, and for an interpreted method the index of its bytecode. An id stands
 * for a method, or for one address in generated code. What the agent must read for it is sent once. */
#pragma once
#include "include/records_shared.h"

/* Ids that have no record. All others are greater. */
#define HOTSPOT_UNREAD 0
#define HOTSPOT_HIDDEN 1

/* What a record is of. An address in a compiled method is one of the last three. */
#define HOTSPOT_INTERPRETED 1
#define HOTSPOT_STUB 2
/* Where it called a Java method. The JVM describes each such address. */
#define HOTSPOT_AT_CALL 3
/* Where it called anything else. */
#define HOTSPOT_AT_OTHER_CALL 4
#define HOTSPOT_INTERRUPTED 5

#define HOTSPOT_MAX_HEAPS 3
#define HOTSPOT_BLOB_BYTES 512
#define HOTSPOT_CONST_METHOD_BYTES 64
#define HOTSPOT_MEMOS 16384

struct hotspot_heap {
	u64 start;
	u64 bytes;
	u64 segment_map;
};

/* For virtual threads. */
struct hotspot_continuations {
	u64 return_barrier;
	/* Where the JVM notes an entry's code, and the address in it that frames return to. It makes
	 * that for its first virtual thread. */
	u64 entry_blob_at;
	u64 entry_return_at;
	/* How a reference is written in the Java heap. */
	u64 heap_base;
	u32 heap_shift;
	u32 is_compressed;
	u32 is_colored;
	/* The offset of a Continuation's first chunk, and those of a chunk's members. */
	u32 tail;
	u32 chunk_parent;
	u32 chunk_continuation;
	u32 chunk_bottom;
	u32 chunk_sp;
	u32 chunk_pc;
	u32 chunk_stack;
};

/* One JVM. The agent's jvm.py says where each of these comes from. */
struct hotspot_vm {
	struct hotspot_heap heaps[HOTSPOT_MAX_HEAPS];
	struct hotspot_continuations continuations;
	u64 code_start;
	u64 code_bytes;
	u64 interpreter_start;
	u64 interpreter_bytes;
	u64 call_stub_return;
	/* Where it counts the classes that it has unloaded. Zero if it doesn't. */
	u64 unloaded_classes_at;
	/* The bits of a Symbol's first word that never change. */
	u64 symbol_mask;
	/* All ones if a blob gives its parts by address, and zero if by offset. */
	u64 address_mask;
	u32 segment_shift;
	/* A blob follows the header of its block. Its members are counted from the block's start. */
	u32 block_bytes;
	u32 block_used;
	u32 blob_size;
	u32 blob_header_size;
	u32 blob_frame_size;
	u32 nmethod_compile_id;
	u32 nmethod_method;
	u32 nmethod_deopt_handler;
	u32 nmethod_deopt_mh_handler;
	u32 nmethod_original_pc;
	/* How much of a block has all of the blob's members, and all of the nmethod's. */
	u32 blob_end;
	u32 nmethod_end;
	u32 nmethod_bytes;
	u32 method_const;
	u32 const_bytes;
	u32 const_pool;
	u32 const_code_size;
	u32 const_name_index;
	u32 pool_bytes;
	u32 pool_holder;
	u32 class_name;
	/* How far below an interpreted frame's pointer its bytecode pointer is. */
	u32 frame_bytecode;
	u32 unused;
};

/* The content of a RECORD_RUNTIME. Besides addresses, it has what shows whether they still hold
 * the same things when the agent reads them. */
struct hotspot_record {
	u32 kind;
	u32 pid;
	u64 method;

	/* Of an interpreted method. Each Symbol has a random hash in its first word. What was not in
	 * memory is zero. */
	u64 const_method;
	u64 class_word;
	u64 name_word;

	/* Of generated code. */
	u64 blob;
	u64 address;
	u64 compile_id;
	/* Where the code that follows `address` first jumps, and whither: zero if out of the method. */
	u64 jump_from;
	u64 jump_to;
};

/* What an earlier sample has found out. CPUs write these with no lock, and the JVM reuses its
 * memory, so each part counts only if it agrees with a hash of what is now at `place`. */
struct hotspot_memo {
	u64 place;
	u64 value;
	u64 seal;
};

struct hotspot_caller {
	u64 ip;
	u64 sp;
	u64 fp;
};

/* The thread as it will be a few instructions on. */
struct hotspot_ahead {
	u64 registers[16];
	u64 pushed_at;
	u64 pushed;
	u64 highest_sp;
	/* The code that it runs in, and its frame's size, if that is a compiled method. */
	u64 start;
	u64 bytes;
	u64 frame_bytes;
	u64 is_interpreter;
	/* Those that lead forwards. */
	u64 takes_branches;
	u32 has_called;
	u32 has_loaded_sp;
	/* As the last thing that it popped. */
	u64 has_popped_rdx;
	u64 outcome;
};

/* Per-CPU room for the sample in progress. */
struct hotspot_walk {
	struct hotspot_vm vm;
	u64 salt;
	/* Changes whenever a Method's memory may have gone to another. */
	u64 method_salt;
	u64 woke_agent_ns;
	/* The index that a frame has if the last Java method was called by it. */
	u64 after_java;
	/* The frame's own address, which a deoptimized one keeps apart. */
	u64 pc;
	u64 word;
	u64 cursor;
	/* Whether a return address may lie between a stub's stack pointer and the frame pointer. */
	u64 has_passed_code;
	struct hotspot_caller caller;
	struct hotspot_ahead ahead;
	/* Of a virtual thread: its entry, the end of the chunk in hand, if any, and the next chunk. */
	u64 entry;
	u64 entry_bytes;
	u64 entry_return;
	u64 chunk_end;
	u64 chunk;
	/* That of the innermost generated frame, if that is a compiled method which has called the JVM. */
	u64 first_return;
	/* The block and the method that were read last. */
	u64 block;
	u64 blob_hash;
	u64 method;
	u64 method_id;
	u64 bytecodes;
	u64 bytecode_count;
	char blob[HOTSPOT_BLOB_BYTES];
	char const_method[HOTSPOT_CONST_METHOD_BYTES];
	struct runtime_record header;
	struct hotspot_record record;
};
