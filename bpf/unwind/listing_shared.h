/* What the kernel finds out about a process's mappings, and tells the agent. */
#pragma once
#include "unwind/tables_shared.h"

#define RECORD_LISTING 9
#define RECORD_FILE 10

#define MAX_LISTED 256
#define MAX_PATH_BYTES 1024
/* With room for one name more. */
#define PATH_ROOM_BYTES 1280

/* Stand-ins for a file's version. */
#define VERSION_ANONYMOUS 0
#define VERSION_VDSO 1
#define VERSION_VDSO_32 2

/* It has every executable mapping. Otherwise it adds to what the agent knows. */
#define LISTING_WHOLE 1
/* The process began a moment ago, and is likely to end as soon. */
#define LISTING_YOUNG 2

/* RECORD_LISTING. Each executable mapping follows as a struct mapping, whose `file` is a version:
 * a hash of what the inode and the dentry say. */
struct listing_header {
	u16 tag;
	u16 map_set;
	u32 policies;
	u64 start_ns;
	u64 exec_count;
	u64 cgroup_id;
	u32 pid;
	u32 flags;
	/* Of its ancestors that have its root, the nearest and the oldest. Zero where there is none. */
	u32 parent;
	u32 elder;
};

/* The mapping is shared. */
#define FILE_SHARED 1
/* The mapping is a copy of the program's code, in its place. The file is the program, and the
 * mapping's base is where the code begins. */
#define FILE_MOVED 2

/* RECORD_FILE: sent before the first listing of a cgroup that has this version. The names in its path
 * follow, from the file up to the process's root, each with a zero byte behind it. */
struct file_header {
	u16 tag;
	u16 map_set;
	u32 policies;
	u64 cgroup_id;
	u64 version;
	u32 flags;
	/* From here on it is of the inode that holds the bytes, which on overlayfs is a layer's. */
	u32 device;
	u64 inode;
	u64 size;
	u64 modified_ns;
	u64 changed_ns;
};

/* A cgroup can forge a version, but misleads only the unwinding of its own stacks. */
struct version_key {
	u64 cgroup_id;
	u64 version;
};

struct known_version {
	/* A key of the map of files. */
	u64 file;
	/* How far the start of the file lies below the mapping's base: see FILE_MOVED. */
	u64 shift;
};

#define TREE_NODE_WORDS 32

/* Per-CPU room for the functions of vmas.c and listing.c. */
struct listing {
	u64 task;
	u64 mm;
	/* The address that is looked for. Then its VMA, or zero in a gap, and where either ends. */
	u64 address;
	u64 vma;
	u64 last;
	/* The last node that was read. If it is a leaf, the addresses that it covers. */
	u64 node[TREE_NODE_WORDS];
	u64 node_first;
	u64 node_last;

	/* What read_mapping found. */
	struct mapping mapping;
	u64 vm_flags;
	u64 vm_file;

	/* How far a path has been followed. */
	u64 mount;
	u64 dentry;
	u64 root[2];
	u64 path_bytes;
	u64 has_described;
	struct file_header file;
	char path[PATH_ROOM_BYTES];

	struct known_version known;
	u64 hash;
	u64 count;
	struct listing_header header;
	struct mapping mappings[MAX_LISTED];
};
