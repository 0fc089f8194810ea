/* From an address in the running process to its file, and from there to its row of a table. */
#pragma once
#include "include/ring.h"
#include "unwind/announce.h"

#define USE_STAMP_NS 1000000000ULL
/* The length of the walk's mapping in a process that the agent has said nothing of. */
#define NO_PAGE (-1ULL)

static __always_inline void ask_for_table(struct sample *sample, struct walk *walk,
					  struct mapped_file *file)
{
	struct table_notice notice = {RECORD_TABLE_WANTED, 0, sample->header.pid, walk->mapping.file};

	if (notify(sample->header.map_set, &notice, sizeof(notice)))
		file->unasked = 0;
}

/* A library may have been unloaded since the agent looked, and another put in its place, even one
 * of the same size. The page of its mark is absent after a fork, but not just after a dlopen. */
static __always_inline bool is_still_mapped(struct sample *sample, struct walk *walk)
{
	u64 mark;

	if (!walk->file.mark)
		return true;
	if (!READ_USER(&mark, sizeof(mark), walk->mapping.base + walk->file.mark_distance)) {
		walk->file.lack = STOP_TABLE_NOT_READY;
		return walk->is_settled;
	}
	if (mark == walk->file.mark)
		return true;
	announce_again(sample);
	walk->is_settled = 0;
	/* A late walk would take it for the old one. */
	walk->file.lack = STOP_UNKNOWN_CODE;
	return false;
}

/* Sets the walk's file to that of its mapping, if the agent still knows it. */
static __always_inline void enter_file(struct sample *sample, struct walk *walk)
{
	struct mapped_file *file = bpf_map_lookup_elem(MAP(FILES), &walk->mapping.file);

	if (!file)
		return;
	if (file->unasked)
		ask_for_table(sample, walk, file);
	/* Seldom, or CPUs would fight over the cache line. */
	if (sample->filtered_at_ns - file->used_ns > USE_STAMP_NS)
		file->used_ns = sample->filtered_at_ns;
	walk->file = *file;
}

/* Goes by the pages that the agent has written, and says whether they can be trusted. */
static __always_inline bool enter_known_mapping(struct sample *sample, struct walk *walk,
						u64 address)
{
	struct mapping_page *page = bpf_map_lookup_elem(MAP(PAGES), &walk->key);
	u64 at = 0;

	if (!page) {
		walk->mapping.length = NO_PAGE;
		walk->is_unheard_of = 1;
		return false;
	}
	walk->is_settled &= at_most(sample->header.announced_ns, page->announced_ns);
#pragma unroll
	for (u32 half = PAGE_MAPPINGS / 2; half; half /= 2) {
		at += half * at_most(page->mappings[at + half].start, address);
		OPAQUE(at);
		at &= PAGE_MAPPINGS - half;
	}
	if (address - page->mappings[at].start >= page->mappings[at].length) {
		if (walk->is_settled)
			walk->file.lack = STOP_UNKNOWN_CODE;
		return false;
	}
	walk->mapping = page->mappings[at];
	enter_file(sample, walk);
	/* A file's mark comes with its table. */
	if (walk->file.lack == STOP_TABLE_NOT_READY)
		return false;
	if (is_still_mapped(sample, walk))
		return true;
	walk->file.table = 0;
	return false;
}

/* Sets the walk's mapping and file. Where it knows of none, the file has only a `lack`. */
static __always_inline void enter_mapping(struct sample *sample, struct walk *walk, u64 address)
{
	walk->file.table = walk->mapping.start = walk->mapping.length = 0;
	walk->file.lack = STOP_TABLE_NOT_READY;
	walk->key.address = __builtin_bswap64(address);
	if (enter_known_mapping(sample, walk, address))
		return;
	walk->is_unheard_of |= !walk->mapping.length;
#ifdef HAVE_VMA_TREE
	if (!IS_LATE)
		CALL(enter_unknown_mapping);
#endif
}

/* Sets the walk's row to the last that starts at or before `offset`. Every table has one at zero.
 * Fails if the table was evicted a moment ago. */
static __always_inline bool search_table(struct walk *walk, u32 offset)
{
	void *table = bpf_map_lookup_elem(MAP(TABLES), &walk->file.table);
	u64 *row;

	if (!table)
		return false;
	walk->low = 0;
	walk->count = walk->file.rows;
	for (u32 i = 0; i < MAX_ROW_BITS && walk->count > 1; i++) {
		if (!(row = array_entry(table, walk->low + walk->count / 2)))
			return false;
		walk->low += walk->count / 2 * at_most((u32)*row, offset);
		walk->count -= walk->count / 2;
	}
	if (!(row = array_entry(table, walk->low)))
		return false;
	walk->row = *row;
	return true;
}

/* A search misses the CPU's cache at most of its steps, and return addresses repeat. */
static __always_inline bool find_row(struct walk *walk, u32 offset)
{
	u64 place = (u64)walk->file.table << 32 | offset;
	struct cached_row *cached = array_entry(MAP(ROW_CACHE), mix(0, place) % CACHED_ROWS);

	if (!cached)
		return false;
	walk->row = *(volatile u64 *)&cached->row;
	if (cached->check == place + mix(0, walk->row))
		return true;
	if (!search_table(walk, offset))
		return false;
	cached->row = walk->row;
	cached->check = place + mix(0, walk->row);
	return true;
}
