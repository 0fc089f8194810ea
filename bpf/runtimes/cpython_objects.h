/* Reading CPython's structs by the layout of the walk in progress. */
#pragma once
#include "include/memory.h"
#include "runtimes/cpython_shared.h"

/* A member of the struct that was last copied. The mask is for the verifier. */
#define MEMBER(type, walk, offset) (*(type *)((walk)->object + ((offset) & (256 - sizeof(type)))))

/* Copies a link of the chain of frames. */
static __always_inline bool read_link(struct cpython_walk *walk, u64 address)
{
	return READ_USER(walk->object, walk->layout.frame_bytes & 0xff, address);
}

/* From 3.12 there is a link in the chain for each call from C, besides the frames. */
static __always_inline bool is_call_from_c(struct cpython_walk *walk)
{
	struct cpython_layout *python = &walk->layout;

	return python->minor >= 12 && MEMBER(u8, walk, python->frame_entry) >= python->entry_owner;
}

/* 3.14 keeps a tag in the pointer's low bits. */
static __always_inline u64 code_of_link(struct cpython_walk *walk)
{
	return MEMBER(u64, walk, walk->layout.frame_code) & ~7ULL;
}

/* By its size, which is another in each version. */
static __always_inline bool is_code_type(struct cpython_walk *walk, u64 type)
{
	if (user_u64(type + PYTHON_TYPE_SIZE) != walk->layout.code_size)
		return false;
	walk->code_type = type;
	return true;
}
