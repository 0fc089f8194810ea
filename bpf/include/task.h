/* Who a task is. With BTF, the agent passes in the offsets of the kernel's structs. Without it,
 * only what the helpers give is known: no start time, and an exec shows as a change of name. */
#pragma once
#include "include/memory.h"
#include "include/sample.h"
#include "include/verifier.h"

#define MAX_PID_LEVELS 8

/* In place of a task's address. The compiler then leaves only the helpers, which are faster. Any
 * other task can be given where the offsets of the census are defined. */
#define RUNNING 0

#define current_pid() pid_of(RUNNING)
#define current_thread() thread_of(RUNNING)
#define identify(header) identify_task(header, RUNNING)

#ifdef TASK_CGROUPS

#define number_on_host(task) read_u32((task) + TASK_PID)

static __always_inline u64 cgroup_of(u64 task)
{
	return read_u64(read_u64(task + TASK_CGROUPS) + CSS_SET_CGROUP);
}

static __always_inline u64 id_of_cgroup(u64 cgroup)
{
	return read_u64(read_u64(cgroup + CGROUP_NODE) + NODE_ID);
}

static __always_inline u64 cgroup_id_of(u64 task)
{
	return task ? id_of_cgroup(cgroup_of(task)) : bpf_get_current_cgroup_id();
}

/* Zero below the task's own cgroup. */
static __always_inline u64 ancestor_id_of(u64 task, u32 level)
{
	u64 cgroup, entry;

	if (!task)
		return bpf_get_current_ancestor_cgroup_id(level);
	cgroup = cgroup_of(task);
	if (level > read_u32(cgroup + CGROUP_LEVEL))
		return 0;
	entry = read_u64(cgroup + CGROUP_ANCESTORS + CGROUP_ANCESTOR_IDS + level * sizeof(u64));
	return CGROUP_ANCESTOR_IDS ? entry : id_of_cgroup(entry);
}

#else

#define number_on_host(task) 0
#define cgroup_id_of(task) bpf_get_current_cgroup_id()
#define ancestor_id_of(task, level) bpf_get_current_ancestor_cgroup_id(level)

#endif

#ifndef PID_NAMESPACE_INODE
#define pid_of(task) \
	((task) ? number_on_host(leader_of(task)) : (u32)(bpf_get_current_pid_tgid() >> 32))
#define thread_of(task) ((task) ? number_on_host(task) : (u32)bpf_get_current_pid_tgid())
#endif

#ifdef HAVE_BTF

static __always_inline u64 address_of(u64 task)
{
	return __builtin_constant_p(task) ? (u64)bpf_get_current_task_btf() : task;
}

/* Of the task, or of a struct that it leads to. From the running one the verifier allows plain
 * loads, which spare a helper's call each. */
static __always_inline u64 member_of(u64 task, u64 address, u64 offset)
{
	return __builtin_constant_p(task) ? *(u64 *)(address + offset) : read_u64(address + offset);
}

static __always_inline u64 leader_of(u64 task)
{
	return member_of(task, address_of(task), TASK_GROUP_LEADER);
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

#define pid_of(task) number_of(leader_of(task))
#define thread_of(task) number_of(address_of(task))

#endif

static __always_inline u64 start_ns_of(u64 task)
{
	return member_of(task, leader_of(task), TASK_START_BOOTTIME) + BOOTTIME_OFFSET_NS;
}

/* Fills in the header, and returns a value that changes with the executable mappings. */
static __always_inline u64 identify_task(struct stack_header *header, u64 task)
{
	u64 address = address_of(task);
	u64 mm = member_of(task, address, TASK_MM);

	header->pid = pid_of(task);
	header->start_ns = start_ns_of(task);
	header->exec_count = member_of(task, address, TASK_SELF_EXEC_ID);
	header->start_stack = 0;
	if (!mm)
		return 0;
	header->start_stack = member_of(task, mm, MM_START_STACK);
	return mix(header->start_stack, member_of(task, mm, MM_EXEC_VM));
}

static __always_inline void read_name(struct stack_header *header)
{
	bpf_probe_read_kernel(header->name, sizeof(header->name),
			      (void *)(leader_of(RUNNING) + TASK_COMM));
}

#else

#ifdef PID_NAMESPACE_INODE

static __always_inline struct bpf_pidns_info current_numbers(void)
{
	struct bpf_pidns_info ids = {};

	bpf_get_ns_current_pid_tgid(PID_NAMESPACE_DEVICE, PID_NAMESPACE_INODE, &ids, sizeof(ids));
	return ids;
}

#define pid_of(task) current_numbers().tgid
#define thread_of(task) current_numbers().pid

#endif

static __always_inline u64 start_ns_of(u64 task)
{
	return 0;
}

static __always_inline void read_name(struct stack_header *header)
{
	bpf_get_current_comm(header->name, sizeof(header->name));
}

static __always_inline u64 identify_task(struct stack_header *header, u64 task)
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
