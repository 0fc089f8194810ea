/* Who is running. With BTF, the agent passes in the offsets of the kernel's structs. Without it,
 * only what the helpers give is known: no start time, and an exec shows as a change of name. */
#pragma once
#include "include/memory.h"
#include "include/sample.h"
#include "include/verifier.h"

#define MAX_PID_LEVELS 8

#ifndef PID_NAMESPACE_INODE
#define current_pid() ((u32)(bpf_get_current_pid_tgid() >> 32))
#define current_thread() ((u32)bpf_get_current_pid_tgid())
#endif

#ifdef HAVE_BTF

static __always_inline u64 current_leader(void)
{
	return read_u64(bpf_get_current_task() + TASK_GROUP_LEADER);
}

#ifdef PID_NAMESPACE_INODE

/* The task's number in the agent's PID namespace, which may not be the innermost. */
static __always_inline u32 number_of(u64 task)
{
	u64 pid = read_u64(task + TASK_THREAD_PID);
	u32 deepest = read_u32(pid + PID_LEVEL);

	for (u32 level = 1; level < MAX_PID_LEVELS && level <= deepest; level++) {
		u64 upid = pid + PID_NUMBERS + level * UPID_SIZE;

		if (read_u32(read_u64(upid + UPID_NS) + PID_NAMESPACE_INUM) == PID_NAMESPACE_INODE)
			return read_u32(upid + UPID_NR);
		OPAQUE(deepest);
	}
	return 0;
}

#define current_pid() number_of(current_leader())
#define current_thread() number_of(bpf_get_current_task())

#endif

static __always_inline u64 current_start_ns(void)
{
	return read_u64(current_leader() + TASK_START_BOOTTIME) + BOOTTIME_OFFSET_NS;
}

/* Fills in the header, and returns a value that changes with the executable mappings. */
static __always_inline u64 identify(struct stack_header *header)
{
	u64 task = bpf_get_current_task();
	u64 mm = read_u64(task + TASK_MM);

	header->pid = current_pid();
	header->start_ns = current_start_ns();
	header->exec_count = read_u64(task + TASK_SELF_EXEC_ID);
	header->start_stack = mm ? read_u64(mm + MM_START_STACK) : 0;
	return mm ? mix(header->start_stack, read_u64(mm + MM_EXEC_VM)) : 0;
}

static __always_inline void read_name(struct stack_header *header)
{
	bpf_probe_read_kernel(header->name, sizeof(header->name),
			      (void *)(current_leader() + TASK_COMM));
}

#else

#ifdef PID_NAMESPACE_INODE

static __always_inline struct bpf_pidns_info current_numbers(void)
{
	struct bpf_pidns_info ids = {};

	bpf_get_ns_current_pid_tgid(PID_NAMESPACE_DEVICE, PID_NAMESPACE_INODE, &ids, sizeof(ids));
	return ids;
}

#define current_pid() current_numbers().tgid
#define current_thread() current_numbers().pid

#endif

static __always_inline u64 current_start_ns(void)
{
	return 0;
}

static __always_inline void read_name(struct stack_header *header)
{
	bpf_get_current_comm(header->name, sizeof(header->name));
}

static __always_inline u64 identify(struct stack_header *header)
{
	u64 name[2] = {};

	bpf_get_current_comm(name, sizeof(name));
	header->pid = current_pid();
	header->start_ns = 0;
	header->exec_count = mix(name[0], name[1]);
	header->start_stack = 0;
	/* Nothing shows a change of mappings, so assume one. */
	return bpf_ktime_get_ns();
}

#endif
