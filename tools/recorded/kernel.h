/* Stands in for BCC and the kernel, so that bpf/ compiles as a shared library for this machine. Maps,
 * calls and the process's memory are left to replay.py. A map is its name. */
#pragma once
#include "include/linux/types.h"

#define HAVE_BTF
#define FLEETPROF_X86_64

/* What replay.py sets. Each member of the task is its own index in `task`, which is also its mm. */
struct machine {
	void *(*lookup)(const char *map, const void *key, u32 key_bytes);
	int (*update)(const char *map, const void *key, u32 key_bytes, const void *value, u32 bytes);
	int (*read_user)(void *to, u32 bytes, u64 from);
	int (*call)(const char *function);
	void (*send)(const void *record, u64 bytes);
	void (*tail_call)(void);
	u64 registers[21];
	u64 task[8];
};

__attribute__((weak)) struct machine machine;

enum {
	TASK_GROUP_LEADER = 0,
	TASK_MM = 0,
	TASK_THREAD_POINTER = 8,
	MM_START_STACK = 16,
	MM_END_CODE = 16,
	MM_START_CODE = 16,
	MM_START_DATA = 16,
	MM_END_DATA = 16,
	/* These are zero. */
	TASK_START_BOOTTIME = 24,
	TASK_SELF_EXEC_ID = 24,
	MM_EXEC_VM = 24,
	TASK_COMM = 24,
	BOOTTIME_OFFSET_NS = 0,
	CLOCK_TICK_NS = 1,
};
enum { BPF_ANY, BPF_NOEXIST, BPF_RB_NO_WAKEUP, BPF_RB_FORCE_WAKEUP };
enum { BPF_RB_AVAIL_DATA, BPF_RB_RING_SIZE = 1 << 20 };

#define MAP(name) ((void *)#name)
#define CALL(name) machine.call(#name)
#define VALUE(name) NULL
#define READ_USER(to, size, from) machine.read_user(to, size, from)
#define BPF_FUNC_tail_call (void *)machine.tail_call

#define bpf_map_lookup_elem(map, key) machine.lookup(map, key, sizeof(*(key)))
#define bpf_map_update_elem(map, key, value, flags) \
	machine.update(map, key, sizeof(*(key)), value, sizeof(*(value)))
#define bpf_ringbuf_output(ring, record, bytes, flags) (machine.send(record, bytes), 0)
#define bpf_perf_event_output(ctx, map, index, record, bytes) (machine.send(record, bytes), 0)
#define bpf_ringbuf_query(ring, what) (what)
#define bpf_probe_read_kernel(to, bytes, from) __builtin_memmove(to, from, bytes)
#define bpf_get_current_task() ((u64)machine.task)
#define bpf_get_current_task_btf() machine.task
#define bpf_task_pt_regs(task) machine.registers
#define bpf_get_current_pid_tgid() (1ULL << 32 | 1)
#define bpf_get_current_cgroup_id() 1
#define bpf_get_current_ancestor_cgroup_id(level) 0
#define bpf_get_smp_processor_id() 0
#define bpf_get_stack(ctx, frames, bytes, flags) 0
#define bpf_ktime_get_ns() 0ULL
