/* What the table unwinder and the agent share. The rules of shared.h hold here too. */
#pragma once

#define PAGE_MAPPINGS 32
#define CACHED_ROWS 16384
#define MAX_ROW_BITS 22

/* The key of a trie. A process with few mappings has one page of them, under a prefix that ends
 * before `address`. One with more has a page for each part of its address space. */
struct page_key {
	u32 prefix_bits;
	u32 pid;
	u64 start_ns;
	u64 exec_count;
	/* Big-endian. */
	u64 address;
};

struct mapping {
	u64 start;
	u64 length;
	/* Where the start of the file would be. */
	u64 base;
	/* A key of the map of files. */
	u64 file;
};

struct mapping_page {
	/* The latest announcement that the agent had heard when it read the mappings. */
	u64 announced_ns;
	/* Sorted. Unused ones start at the highest address. */
	struct mapping mappings[PAGE_MAPPINGS];
};

/* One version of a file. Neither its key nor its table's is ever used again for another. */
struct mapped_file {
	/* A key of the map of tables. Zero: it has none, and `lack` is the STOP that says why. */
	u32 table;
	u32 rows;
	u32 lack;
	/* The agent wants to hear of the first stack that needs the table. */
	u32 unasked;
	/* Where the file can be unloaded: a word that tells it from others, and its distance from the
	 * mapping's base. */
	u64 mark;
	u64 mark_distance;
	u64 used_ns;
};

/* Goes through the ring buffer when a stack needs a table. It is told apart by its size. */
struct table_notice {
	u64 file;
	u64 pid;
};

/* All CPUs share the cache with no lock. An entry that two of them tore fails its check. */
struct cached_row {
	u64 check;
	u64 row;
};

/* Per-CPU room for the walk in progress. It is in a map so that it outlasts a tail call, and so
 * that the verifier knows nothing of it, and finds every frame's paths alike. */
struct walk {
	/* In a frame's order, so that one read sets both. */
	u64 fp;
	u64 ip;
	u64 sp;
	u64 cfa;
	/* Where the frame pointer was saved, while nothing has needed it. */
	u64 fp_at;
	/* One where `ip` is a return address: its call may be the last instruction of a function. */
	u64 after_call;
	/* Whether the last step followed the frame pointer. */
	u32 in_chain;
	/* Why the latest such step had no row, as a STOP. */
	u32 guessed_for;
	u32 hops;
	/* The process has mapped no code since the agent looked. */
	u32 is_settled;
	u32 low;
	u32 count;
	u64 row;
	u32 rule;
	u32 at_clone;
	/* The leaf's struct registers. */
	u64 registers[21];
	struct page_key key;
	struct mapping mapping;
	struct mapped_file file;
};
