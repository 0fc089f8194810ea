/* Maps and functions, by placeholders that the agent's linker fills in when it loads a program.
 *
 * A function is `int name(void)`, in a .c file. The verifier checks it once, however often it is
 * called, so a loop of calls may be as long as a stack is deep. A call to one that has not been
 * linked gives zero. A chain of calls may be 8 deep, and has 512 bytes of stack in all.
 *
 * A program that calls functions must make no tail call: on aarch64 that takes Linux 6.0. */
#pragma once

#ifndef MAP
#define MAP(name) ((void *)bpf_pseudo_fd(BPF_PSEUDO_MAP_FD, MAP_##name))
#define CALL(name) (((int (*)(void))CALL_##name)())
/* The one entry of an array, or NULL in a program that is linked without it. */
#define VALUE(name) ((void *)bpf_pseudo_fd(BPF_PSEUDO_MAP_VALUE, VALUE_##name))
#endif

/* In the program of unwind/late.c, where the running task is the agent and not what was sampled.
 * The kernel takes the other branch out when it loads a program. */
#define IS_LATE (VALUE(KEPT_MEMORY) != NULL)

static __always_inline void *array_entry(void *map, u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}
