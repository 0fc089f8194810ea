/* The agent creates the maps and fills their descriptors in when it loads a program. So the
 * compiler needs none, and separately compiled programs can share them. */
#pragma once
#include "shared.h"

/* For each call that BCC sees to this helper by name, it indexes all of the kernel's symbols anew,
 * which took as long as the rest of the compile. */
#define bpf_probe_read_user ((int (*)(void *, u32, const void *))BPF_FUNC_probe_read_user)

#define MAP(name) ((void *)bpf_pseudo_fd(BPF_PSEUDO_MAP_FD, name##_FD))

/* Keeps the compiler from reasoning about a value, and so from dropping or moving a bounds check
 * that the verifier has to see. In a loop with two limits, it keeps them from becoming one. */
#define OPAQUE(value) asm volatile("" : "+r"(value))
/* Has what is in memory read again. The verifier then finds the paths that led here alike, and
 * checks what follows only once. */
#define BARRIER() asm volatile("" ::: "memory")

static __always_inline void *array_entry(void *map, u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}

static __always_inline struct config *config_in(void *outer, u32 index)
{
	void *inner = array_entry(outer, index);

	return inner ? array_entry(inner, 0) : NULL;
}

/* Read once for each tick: the agent may swap sides at any moment, and waits for ticks that are
 * under way. Later stages use config_of_side. */
static __always_inline struct config *active_config(void)
{
	return config_in(MAP(ACTIVE), 0);
}

static __always_inline struct config *config_of_side(u32 side)
{
	return config_in(MAP(CONFIGS), side);
}

static __always_inline struct timer_ledger *timer_ledger_of(u32 side, u32 timer)
{
	return array_entry(MAP(TIMER_LEDGERS), side * MAX_POLICIES + timer);
}

static __always_inline struct policy_ledger *policy_ledger_of(u32 side, u32 policy)
{
	return array_entry(MAP(POLICY_LEDGERS), side * MAX_POLICIES + policy);
}

static __always_inline struct sample *sample_in_progress(void)
{
	return array_entry(MAP(SAMPLE), 0);
}

static __always_inline void go_to_stage(void *ctx, u32 stage)
{
	((long (*)(void *, void *, u32))BPF_FUNC_tail_call)(ctx, MAP(STAGES), stage);
}

static __always_inline u64 mix(u64 hash, u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15ULL;
	return hash ^ (hash >> 32);
}
