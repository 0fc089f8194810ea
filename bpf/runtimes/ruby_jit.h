/* Unwinding through the code that Ruby's compilers generate.
 *
 * However many Ruby frames YJIT's code runs, it has one native frame: three saved registers, and at
 * times a few more. It keeps no frame pointer, but it pushes all that it has, so nothing stale lies
 * in that frame. Its caller is the first address there that follows an indirect call in the VM.
 *
 * ZJIT's code has a native frame for each method, with a frame pointer. */
#pragma once
#include "runtimes/ruby_objects.h"
#include "unwind/handover.h"

#define SAVED_REGISTERS 3
/* A return address lies 8 bytes above a multiple of 16, so each try is two words further. */
#define MAX_TRIES 10
#define MAX_JIT_FRAME_BYTES 4096

/* call *%reg, or *N(%reg) with one or four bytes of N. */
static __always_inline bool ends_in_indirect_call(u64 code)
{
	return (code >> 48 & 0xf8ff) == 0xd0ff || (code >> 40 & 0xf8ff) == 0x50ff ||
	       (code >> 32 & 0xffffff) == 0x2454ff || (code >> 16 & 0xf8ff) == 0x90ff;
}

/* Says whether the word at `value` is an address that the VM calls compiled code from. */
static __always_inline bool holds_call_site(struct sample *sample, struct ruby_walk *walk)
{
	u64 address;

	if (!read_stack(&sample->walk, &sample->walk.word, 1, walk->value))
		return false;
	address = sample->walk.word;
	if (address - walk->process.code_start >= walk->process.code_bytes)
		return false;
	/* A late walk lacks the code, as does a forked child that has yet to run it. */
	if (address != walk->call_site && READ_USER(walk->object, 8, address - 8) &&
	    !ends_in_indirect_call(walk->object[0]))
		return false;
	walk->call_site = address;
	return true;
}

static __always_inline bool returns_to_vm(struct ruby_walk *walk, u64 at)
{
	walk->value = at;
	return CALL(ruby_holds_call_site);
}

static __always_inline int return_to_vm(struct walk *native, struct ruby_walk *walk)
{
	/* Under --yjit-perf, and in ZJIT's entry, the frame pointer has been saved too. */
	u64 fp = native->fp == walk->value - 8 ? user_u64(native->fp) : native->fp;

	return return_to(native, walk->call_site, walk->value + 8, fp);
}

/* Says whether the frame pointer leads to compiled code, which is then in the walk's object. */
static __always_inline bool is_chained(struct walk *native, struct ruby_walk *walk)
{
	u64 ip = native->ip, owner = native->owner;
	bool is_own;

	if (native->fp - native->sp > MAX_JIT_FRAME_BYTES || !read_stack(native, walk->object, 2, native->fp))
		return false;
	native->ip = walk->object[1];
	is_own = find_owner(native) == owner;
	native->ip = ip;
	native->owner = owner;
	return is_own;
}

/* Returns zero for code that turns out to be another compiler's. */
static __always_inline int leave_compiled_code(struct walk *native, struct ruby_walk *walk)
{
	frame_pointer_of(native);
	BARRIER();
	if (returns_to_vm(walk, native->sp + 8 * SAVED_REGISTERS) && (native->sp & 15) == 0)
		return return_to_vm(native, walk);
	if (walk->process.has_zjit && is_chained(native, walk))
		return return_to(native, walk->object[1], native->fp + 16, walk->object[0]);
#pragma nounroll
	for (u32 i = 0; i < MAX_TRIES; i++) {
		if (returns_to_vm(walk, (native->sp | 8) + 16 * i))
			return return_to_vm(native, walk);
	}
	return 0;
}
