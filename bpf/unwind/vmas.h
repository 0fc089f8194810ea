/* What the functions that read a process's mappings have in common. */
#pragma once
#include "include/task.h"
#include "unwind/listing_shared.h"

#define VM_WRITE 0x2
#define VM_EXEC 0x4
#define VM_MAYSHARE 0x80
#define VM_HUGETLB 0x400000

/* What read_mapping says. */
enum { MAPPING_UNREADABLE, MAPPING_NOT_CODE, MAPPING_FOUND };

static __always_inline struct listing *listing_in_progress(void)
{
	return array_entry(MAP(LISTING), 0);
}

/* Comes before read_mapping, which keeps a part of the tree from one call to the next. */
static __always_inline void begin_reading(struct listing *listing, u64 address)
{
	listing->task = bpf_get_current_task();
	listing->mm = read_u64(listing->task + TASK_MM);
	listing->address = address;
	listing->node_first = -1;
	listing->count = listing->has_described = 0;
}

static __always_inline bool read_kernel(void *to, u32 bytes, u64 from)
{
	return !bpf_probe_read_kernel(to, bytes, (void *)from);
}
