/* What goes to the agent. Every record, in the ring or in a Stream buffer, starts with a u16 tag.
 * In a Stream buffer, the map set follows it as a u16.
 * A collector defines the tags of its own records, and takes the next free numbers. */
#pragma once

#define RECORD_STACK 1
#define RECORD_FILLING 2
#define RECORD_TABLE_WANTED 3
#define RECORD_RUNTIME 4

#define STACK_TRUNCATED 1
#define STACK_REACHED_NULL 2
#define STACK_WITHOUT_KERNEL 4
#define STACK_BY_TABLES 8
/* The walk lacked a table. The stack's memory has been sent too, if there was room. */
#define STACK_UNFINISHED 16
/* Four bits of the flags say why an unwind stopped early. The agent's stops.py describes each. */
#define STACK_STOP_SHIFT 8
#define STACK_STOP_MASK 15
#define STOP_TABLE_NOT_READY 1
#define STOP_NO_UNWIND_INFO 2
#define STOP_UNSUPPORTED_RULE 3
#define STOP_UNREADABLE_STACK 4
#define STOP_NO_TABLE_MEMORY 5
#define STOP_BROKEN_CHAIN 6
#define STOP_UNKNOWN_CODE 7
#define STOP_UNCERTAIN_CALLER 11
#define STOP_NO_ROOM_TO_KEEP 8
#define STOP_TOO_DEEP_TO_KEEP 9
#define STOP_THREAD_RAN 14
#define STOP_MEMORY_NOT_READ 15

/* RECORD_STACK: sent once for each distinct stack. The addresses of the kernel frames follow, then
 * those of the user frames, and the runtime frames end the record. Each list starts at the leaf. */
struct stack_header {
	u16 tag;
	u16 map_set;
	/* The policies that wanted the sample, so that the agent's work on it is charged to them. */
	u32 policies;
	u64 stack_id;
	u64 start_ns;
	u64 exec_count;
	/* Changes whenever the process's executable mappings may have. */
	u64 announced_ns;
	/* The stack's first sample. Zero for a thread that was found asleep. */
	u64 sampled_ns;
	/* The address of the main stack, which differs after an exec. Zero when unknown. */
	u64 start_stack;
	/* Below a container's cgroup, the container's. */
	u64 cgroup_id;
	/* As the agent's PID namespace sees it. Zero for a process outside that namespace. */
	u32 pid;
	u32 flags;
	u16 kernel_frames;
	u16 user_frames;
	u32 runtime_frames;
	/* The contenders whose targets include the task, if there are several. */
	u64 covered_by;
	char name[16];
};

#define RUNTIME_FRAME_WORDS 3

/* A frame of a language runtime. Only that runtime knows what the words mean. */
struct runtime_frame {
	u16 runtime;
	/* Bits of its stack pointer, by which a late walk knows it. Zero for a frame in the heap. */
	u16 mark;
	/* The index of the user frame that it runs in. Past the last, if the walk did not get there. */
	u32 user_frame;
	u64 words[2];
};

/* RECORD_RUNTIME: what a runtime needs to name frames. Its content follows. */
struct runtime_record {
	u16 tag;
	u16 map_set;
	u32 policies;
	u64 runtime;
	u64 id;
};
