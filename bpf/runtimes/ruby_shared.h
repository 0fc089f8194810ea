/* What ruby.c and the agent share. */
#pragma once
#include "include/records_shared.h"
#include "unwind/handover_shared.h"

/* A frame is two words: the id of its function, or zero, and its position. The low half of a
 * position is that of the program counter, and the high half has the flags of a chain's links. */

/* A function's texts. It lacks those that don't apply to it. */
#define RUBY_LABEL 0
#define RUBY_PATH 1
#define RUBY_OWNER 2
#define RUBY_METHOD 3
#define RUBY_TEXTS 4
#define MAX_RUBY_TEXT_BYTES 256

/* Its method is a singleton method. It is the very block that was given to define_method. */
#define RUBY_SINGLETON 1
#define RUBY_DEFINED_BY_IT 2

#define MAX_RUBY_RANK_BYTES 4048
#define MAX_RUBY_LINES_BYTES 24576
#define RUBY_TABLES_BYTES 28624
#define RUBY_LINE_ENTRY_BYTES 12
/* The table of ranks has words for the first positions, and then blocks. */
#define RUBY_FIRST_RANKS 54
#define RUBY_RANKS_PER_WORD 9
#define RUBY_RANKS_PER_BLOCK 512
#define RUBY_RANK_BLOCK_BYTES 80

/* The same in every version. */
#define RUBY_TYPE_MASK 31
#define RUBY_STRING 5
#define RUBY_ARRAY 7
#define RUBY_STRING_IN_HEAP 8192
#define RUBY_ARRAY_EMBEDDED 8192
#define RUBY_STRING_LENGTH_SHIFT 14
#define RUBY_ARRAY_LENGTH_SHIFT 15
#define RUBY_SYMBOLS_PER_ARRAY 512
#define RUBY_ID_SHIFT 4

#define RUBY_STACK_WINDOW_WORDS 64
#define RUBY_RECENT_FRAMES 512

struct ruby_process {
	/* Its version's layout, which the agent's layouts.py describes. */
	u32 frame_bytes;
	u32 body_lines;
	u32 embedded_text;
	u32 array_length_mask;
	u32 singleton_flag;
	u32 class_name;
	u32 class_attached;
	u32 has_zjit;
	/* Of ruby_current_ec: where a thread's vector of TLS blocks has its block, and its offset in
	 * that. Without the first, the offset is from the thread pointer. */
	u64 context_block;
	u64 context_offset;
	/* All of the VM's own code. */
	u64 code_start;
	u64 code_bytes;
	/* The address of ruby_global_symbols.ids. */
	u64 symbols;
	/* Before 3.3: the IDs of a class's hidden variables. In 3.2, also the array of shapes. */
	u64 name_id;
	u64 attached_id;
	u64 shapes;
};

struct ruby_text {
	/* All of the string's. Of a long one, the data is the end. */
	u32 length;
	u32 bytes;
	char data[MAX_RUBY_TEXT_BYTES];
};

/* The content of a RECORD_RUNTIME, sent once for each function. Its ranks and its lines follow. */
struct ruby_function {
	u32 flags;
	/* What a frame's position is at the first instruction, and how many words there are. */
	u32 first_position;
	u32 code_words;
	u32 rank_bytes;
	struct ruby_text texts[RUBY_TEXTS];
};

/* What a frame was, by the hash of its addresses. Each CPU has an array of these. */
struct ruby_recent_frame {
	u64 key;
	u64 id;
	u64 pc;
	/* The walk that last made sure of it. */
	u64 walk;
};

/* Per-CPU room for the sample in progress. */
struct ruby_walk {
	struct ruby_process process;
	u64 serial;
	u64 salt;
	u64 sent_bytes;
	/* The last return address that was found to follow a call of compiled code. */
	u64 call_site;

	/* The next control frame, the end of them all, and the copy of those from `batch_at` on. */
	u64 cfp;
	u64 cfp_end;
	u64 batch_at;
	u64 batch[136];
	/* The VM's stack of values, which grows towards the control frames, and a copy of a part. */
	u64 stack;
	u64 window_at;
	u64 window[RUBY_STACK_WINDOW_WORDS];

	/* The frame in hand. */
	u64 pc;
	u64 iseq;
	u64 frame_flags;
	u64 key;
	u64 id;
	u64 env[3];
	/* Its method, if it has one, and whether nothing else tells its code from what comes later. */
	u64 owner;
	u64 method_id;
	u64 method_type;
	u64 is_transient;
	/* The latest frame. It is held back until it is known whether it has a caller. */
	u64 held_id;
	u64 held_position;
	u64 found;

	/* What the functions that read objects take and give, and whether a read has failed. */
	u64 value;
	u64 wanted;
	u64 has_failed;
	u64 object[8];
	u64 body[20];

	struct runtime_record record;
	struct ruby_function function;
	char tables[RUBY_TABLES_BYTES];
};
