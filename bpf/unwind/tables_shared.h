/* Where the table unwinder finds a process's mappings, their files, and the files' tables. */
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

/* RECORD_TABLE_WANTED: a stack of this process needs this file's table. */
struct table_notice {
	u16 tag;
	u16 unused;
	u32 pid;
	u64 file;
};

/* All CPUs share the cache with no lock. An entry that two of them tore fails its check. */
struct cached_row {
	u64 check;
	u64 row;
};
