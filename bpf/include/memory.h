/* Reading memory. A read never waits: a page that is not in memory fails it. */
#pragma once
#include "include/link.h"
#include "unwind/late_shared.h"

/* A late walk reads the agent's copy of the process's memory. What that lacks can't be read. */
static __always_inline u64 place_of(u64 from, u64 bytes)
{
	struct kept_memory *kept = VALUE(KEPT_MEMORY);

	if (!kept)
		return from;
	kept->read = (struct user_read){from, bytes};
	CALL(late_find_copy);
	return kept->copy;
}

#ifndef READ_USER
/* Says whether it worked. For each call that BCC sees to this helper by name, it indexes all of the
 * kernel's symbols anew, which took as long as the rest of the compile. */
#define READ_USER(to, size, from) \
	(!((int (*)(void *, u32, u64))BPF_FUNC_probe_read_user)(to, size, place_of(from, size)))
#endif

/* These give zero where the memory cannot be read. */
static __always_inline u64 user_u64(u64 address)
{
	u64 value = 0;

	(void)READ_USER(&value, sizeof(value), address);
	return value;
}

static __always_inline u64 read_u64(u64 address)
{
	u64 value = 0;

	bpf_probe_read_kernel(&value, sizeof(value), (void *)address);
	return value;
}

static __always_inline u32 read_u32(u64 address)
{
	u32 value = 0;

	bpf_probe_read_kernel(&value, sizeof(value), (void *)address);
	return value;
}
