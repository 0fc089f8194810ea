/* Reading what pthread_getspecific would give a thread, for its first 128 keys, from its thread
 * pointer alone. Neither C library makes its struct pthread public, so the words that come of this
 * are candidates: whoever asks must know its own value when it sees it. */
#pragma once
#ifndef READ_USER
#include "include/memory.h"
#endif

/* glibc has blocks of 32 keys, each a serial number and a value. The first block lies just before
 * the list of blocks, so the list is known by its first word, wherever a version has put it. */
#define KEY_BLOCK_WORDS 64
#define KEY_BLOCK_BYTES (KEY_BLOCK_WORDS * sizeof(u64))
#define KEY_BLOCKS 4
/* musl has one pointer, to all 128 values. */
#define MUSL_KEYS 128

/* From the thread pointer: where the search for glibc's list begins, and musl's pointer, as of
 * 1.2.2. glibc 2.36 has the list at 0x510 on x86-64, and at -0x430 on aarch64. */
#ifdef FLEETPROF_X86_64
#define GLIBC_LIST_FROM 0x4d0
#define MUSL_KEYS_AT 0x80
#else
#define GLIBC_LIST_FROM -0x570
#define MUSL_KEYS_AT -0x58
#endif

/* `words` has room for KEY_BLOCKS blocks. Returns how many it was given. */
static __always_inline u32 read_thread_keys(u64 *words, u64 thread_pointer)
{
	u64 first = thread_pointer + GLIBC_LIST_FROM - KEY_BLOCK_BYTES, blocks[KEY_BLOCKS];
	u32 at = KEY_BLOCK_WORDS, count = 0;

	if (READ_USER(words, KEY_BLOCK_BYTES, first + KEY_BLOCK_BYTES)) {
#pragma nounroll
		for (at = 0; at < KEY_BLOCK_WORDS && words[at] != first; at++)
			first += sizeof(u64);
	}
	if (at == KEY_BLOCK_WORDS) {
		if (!READ_USER(blocks, sizeof(u64), thread_pointer + MUSL_KEYS_AT) || !blocks[0])
			return 0;
		return READ_USER(words, MUSL_KEYS * sizeof(u64), blocks[0]) ? MUSL_KEYS : 0;
	}
	if (!READ_USER(blocks, sizeof(blocks), first + KEY_BLOCK_BYTES))
		return 0;
#pragma unroll
	for (u32 i = 0; i < KEY_BLOCKS; i++) {
		if (blocks[i] && READ_USER(words + count, KEY_BLOCK_BYTES, blocks[i]))
			count += KEY_BLOCK_WORDS;
	}
	return count;
}
