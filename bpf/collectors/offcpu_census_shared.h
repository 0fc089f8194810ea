/* What a census says of each thread that it finds off the CPU. */
#pragma once
#include "collectors/offcpu_shared.h"
#include "include/sample_shared.h"

/* A process has been moved to another cgroup. The tag is all there is. */
#define RECORD_MOVED 12

struct sighting {
	/* The `since_ns` of the blocks that the hook began for it. Zero if there are none. */
	u64 begun_ns;
	/* When it left the CPU, or later. */
	u64 left_ns;
	/* When its process last changed cgroups, if that was seen. */
	u64 moved_ns;
	/* The policies that target it, and those of them that the hook has not dealt with under the plan
	 * in force. Its stack is read only for these. */
	u32 wanted;
	u32 unserved;
	/* Its first free lane in the map of blocks, and whether there was room for a marker. */
	u32 lane;
	u32 is_marked;
	/* How often it has left a CPU. */
	u64 switches;
	u64 ip;
	u64 sp;
	u64 thread_pointer;
};

/* The record ends with the header's kernel frames. */
struct sleeper {
	struct sighting sighting;
	/* A block that the hook will send to the agent when the thread runs. */
	struct block marker;
	/* Its struct registers in user mode. */
	u64 registers[34];
	struct stack_header header;
	u64 frames[MAX_KERNEL_FRAMES];
};
