/* Finding the blob of generated code that has an address, and telling the agent of that address.
 *
 * The code cache is freed and reused. So a blob's header is read at each sample, and a compiled
 * method's id is made of the number of its compilation, which no other has. */
#pragma once
#include "runtimes/hotspot_walk.h"

#define FREE_SEGMENT 0xff
#define MOST_HOPS 128

#define BLOB(type, java, member) MEMBER_OF(type, (java)->blob, (java)->vm.member)

static __always_inline u64 blob_of(struct hotspot_walk *java)
{
	return java->block + java->vm.block_bytes;
}

static __always_inline bool is_nmethod(struct hotspot_walk *java)
{
	return BLOB(u16, java, blob_header_size) == java->vm.nmethod_bytes;
}

/* Zero or less where a stub has no frame, or does not say. */
static __always_inline s64 frame_bytes_of(struct hotspot_walk *java)
{
	return 8LL * BLOB(s32, java, blob_frame_size);
}

static __always_inline bool is_in_blob(struct hotspot_walk *java, u64 address)
{
	return java->block && address - blob_of(java) < BLOB(u32, java, blob_size);
}

/* What follows a small stub need not be in memory. */
static __always_inline bool read_block(struct hotspot_walk *java, u64 block)
{
	bool was_read =
		READ_USER(java->blob, index_below(java->vm.nmethod_end, HOTSPOT_BLOB_BYTES), block) ||
		READ_USER(java->blob, index_below(java->vm.blob_end, HOTSPOT_BLOB_BYTES), block);
	u64 serial = is_nmethod(java) ? BLOB(u32, java, nmethod_compile_id) : BLOB(u32, java, blob_size);

	java->block = was_read && BLOB(u8, java, block_used) == 1 ? block : 0;
	java->blob_hash = mix(mix(java->salt, block), serial);
	return is_in_blob(java, java->pc);
}

/* A heap has a byte for each segment, which says how far to step back towards its block's start. */
static __always_inline int find_blob(struct sample *sample, struct hotspot_walk *java)
{
	struct hotspot_heap *heap;
	u8 back;

	heap = java->vm.heaps;
	for (u32 i = 1; i < HOTSPOT_MAX_HEAPS && java->pc - heap->start >= heap->bytes; i++)
		heap++;
	if (java->pc - heap->start >= heap->bytes)
		return false;
	java->cursor = (java->pc - heap->start) >> (java->vm.segment_shift & 63);
#pragma nounroll
	for (u32 i = 0; i < MOST_HOPS; i++) {
		if (!READ_USER(&back, 1, heap->segment_map + java->cursor) || back == FREE_SEGMENT)
			return false;
		if (!back)
			break;
		java->cursor -= back;
		BARRIER();
	}
	return !back && read_block(java, heap->start + (java->cursor << (java->vm.segment_shift & 63)));
}

/* Says whether the blob that has `pc` is now in hand. */
static __always_inline bool take_blob(struct hotspot_walk *java, struct hotspot_memo *memo)
{
	return is_in_blob(java, java->pc) ||
	       (memo && memo->place && read_block(java, memo->place) && memo->value == java->blob_hash) ||
	       CALL(hotspot_find_blob);
}

/* A deoptimized frame returns to its method's handler, and keeps the true address in itself. */
static __always_inline bool is_deoptimized(struct hotspot_walk *java)
{
	u32 place = java->pc - (blob_of(java) & ~java->vm.address_mask);

	return place == BLOB(u32, java, nmethod_deopt_handler) ||
	       place == BLOB(u32, java, nmethod_deopt_mh_handler);
}

/* For the record's `kind` at `pc`, in the blob in hand. */
static __always_inline u64 id_of_address(struct hotspot_walk *java)
{
	return as_id(mix(java->blob_hash, java->pc << 8 | java->record.kind));
}

/* Says whether the agent has the record, or will. */
static __always_inline int tell_of_address(struct sample *sample, struct hotspot_walk *java)
{
	java->record.blob = blob_of(java);
	java->record.address = java->pc;
	java->record.method = BLOB(u64, java, nmethod_method);
	java->record.compile_id = BLOB(u32, java, nmethod_compile_id);
	return tell_agent(sample, java, id_of_address(java));
}
