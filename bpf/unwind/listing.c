/* Telling the agent of a process's executable mappings and their files, so that it needs no /proc:
 * most processes of a build or a shell script are gone before it could look. */
#ifdef HAVE_VMA_TREE

#include "include/config.h"
#include "unwind/mappings.h"
#include "unwind/vmas.h"

/* Mappings of any kind, and the gaps between them. */
#define MAX_TREE_SLOTS 1024
#define MAX_PATH_STEPS 48
#define MAX_NAME_BYTES 256
#define MAX_ANCESTORS 8
#define OVERLAYFS_MAGIC 0x794c7630
/* A mapping that the agent lacks is told of again after 2^26 ns, in case it has come back. */
#define RETELL_SHIFT 26

static __always_inline bool was_sent(u64 id)
{
	return bpf_map_lookup_elem(MAP(SENT), &id);
}

static __always_inline void note_sent(u64 id)
{
	u32 sent = 1;

	bpf_map_update_elem(MAP(SENT), &id, &sent, BPF_ANY);
}

static __always_inline u64 hash_of(struct mapping *mapping)
{
	return mix(mix(mix(mapping->file, mapping->start), mapping->length), mapping->base);
}

static __always_inline u32 pid_of_other(u64 task)
{
#ifdef PID_NAMESPACE_INODE
	return number_of(read_u64(task + TASK_GROUP_LEADER));
#else
	return read_u32(task + TASK_TGID);
#endif
}

static __always_inline void read_root(u64 *root, u64 task)
{
	read_kernel(root, 2 * sizeof(u64), read_u64(task + TASK_FS) + FS_ROOT);
}

/* A mapping on overlayfs has a layer's file. Where that has the layer's path too, the path that the
 * process knows lies behind it. The flag that says so differs from kernel to kernel. */
static __always_inline void begin_path(struct listing *listing)
{
	u64 path = listing->vm_file + FILE_PATH, user_path = listing->vm_file + FILE_USER_PATH;
	u64 sb = read_u64(read_u64(user_path) + VFSMOUNT_SB);

	if (read_u64(sb + SB_MAGIC) == OVERLAYFS_MAGIC &&
	    read_u64(read_u64(user_path + 8) + DENTRY_SB) == sb)
		path = user_path;
	read_kernel(&listing->mount, 2 * sizeof(u64), path);
	read_root(listing->root, listing->task);
	listing->path_bytes = 0;
}

/* Adds a name to the path, or leaves a mount. Says whether there is more. */
int climb_path(void)
{
	struct listing *listing = listing_in_progress();
	u64 at, parent;
	long bytes;

	if (!listing || (listing->mount == listing->root[0] && listing->dentry == listing->root[1]))
		return false;
	if (listing->dentry == read_u64(listing->mount + VFSMOUNT_ROOT)) {
		u64 mount = listing->mount - MOUNT_VFSMOUNT;

		parent = read_u64(mount + MOUNT_PARENT);
		listing->dentry = read_u64(mount + MOUNT_POINT);
		listing->mount = parent + MOUNT_VFSMOUNT;
		return parent != mount;
	}
	parent = read_u64(listing->dentry + DENTRY_NAME);
	at = listing->path_bytes;
	OPAQUE(at);
	if (at >= MAX_PATH_BYTES)
		return false;
	bytes = bpf_probe_read_kernel_str(listing->path + at, MAX_NAME_BYTES, (void *)parent);
	if (bytes <= 0)
		return false;
	listing->path_bytes += bytes;
	parent = read_u64(listing->dentry + DENTRY_PARENT);
	if (parent == listing->dentry)
		return false;
	listing->dentry = parent;
	return true;
}

/* Describes the file that read_mapping found, unless the agent has it. Fails if the ring is full. */
int describe_file(void)
{
	struct sample *sample = sample_in_progress();
	struct listing *listing = listing_in_progress();
	struct config *config = sample ? config_of(sample->header.map_set) : NULL;
	u64 id, bytes;
	void *ring;

	if (!listing || !config)
		return false;
	id = mix(mix(config->seed, sample->header.cgroup_id), listing->mapping.file);
	if (!listing->vm_file || was_sent(id))
		return true;
	listing->file.tag = RECORD_FILE;
	listing->file.map_set = sample->header.map_set;
	listing->file.policies = sample->header.policies;
	listing->file.cgroup_id = sample->header.cgroup_id;
	listing->file.version = listing->mapping.file;
	begin_path(listing);
#pragma nounroll
	for (u32 i = 0; i < MAX_PATH_STEPS && CALL(climb_path); i++)
		BARRIER();
	if (!(ring = ring_of(sample->header.map_set)))
		return false;
	bytes = listing->path_bytes;
	OPAQUE(bytes);
	if (bytes > PATH_ROOM_BYTES ||
	    bpf_ringbuf_output(ring, &listing->file, sizeof(listing->file) + bytes, BPF_RB_NO_WAKEUP))
		return false;
	note_sent(id);
	listing->has_described = 1;
	return true;
}

/* Finds who may still be there to open the process's files through, once it has gone. */
int find_ancestors(void)
{
	struct listing *listing = listing_in_progress();
	u64 task, root[2];

	if (!listing)
		return 0;
	listing->header.parent = listing->header.elder = 0;
	task = listing->task;
	read_root(listing->root, task);
#pragma nounroll
	for (u32 i = 0; i < MAX_ANCESTORS; i++) {
		u32 pid;

		task = read_u64(task + TASK_REAL_PARENT);
		read_root(root, task);
		if (root[0] != listing->root[0] || root[1] != listing->root[1] || !(pid = pid_of_other(task)))
			break;
		listing->header.elder = pid;
		if (!i)
			listing->header.parent = pid;
		BARRIER();
	}
	return 0;
}

/* Sends the mappings, under the flags that the header has. Wakes the agent if it has work to do
 * while the process lives. */
int send_listing(void)
{
	struct sample *sample = sample_in_progress();
	struct listing *listing = listing_in_progress();
	struct listing_header *header;
	u64 count, wake;
	void *ring;

	if (!listing || !sample || !(ring = ring_of(sample->header.map_set)))
		return false;
	header = &listing->header;
	header->tag = RECORD_LISTING;
	header->map_set = sample->header.map_set;
	header->policies = sample->header.policies;
	header->start_ns = sample->header.start_ns;
	header->exec_count = sample->header.exec_count;
	header->cgroup_id = sample->header.cgroup_id;
	header->pid = sample->header.pid;
	CALL(find_ancestors);
	sample->announce |= listing->has_described;
	wake = waking_for(ring, listing->has_described);
	count = listing->count;
	OPAQUE(count);
	return count <= MAX_LISTED &&
	       !bpf_ringbuf_output(ring, header, sizeof(*header) + count * sizeof(struct mapping), wake);
}

/* Adds the next slot of the tree if it is code, and says whether there are more. At the end of the
 * tree, and only there, the listing becomes whole. */
int list_next(void)
{
	struct listing *listing = listing_in_progress();
	int outcome = CALL(read_mapping);

	if (!listing || outcome == MAPPING_UNREADABLE)
		return false;
	if (outcome == MAPPING_FOUND) {
		if (listing->count >= MAX_LISTED || !CALL(describe_file))
			return false;
		listing->mappings[listing->count++ % MAX_LISTED] = listing->mapping;
		listing->hash = mix(listing->hash, hash_of(&listing->mapping));
	}
	listing->address = listing->last + 1;
	if (!listing->address)
		listing->header.flags |= LISTING_WHOLE;
	return listing->address != 0;
}

/* Lists as many of the process's mappings as there is time for, and sends them unless they have the
 * sample's `listed_hash` already. Sets that, and says whether the agent now has them all. */
int list_mappings(void)
{
	struct sample *sample = sample_in_progress();
	struct listing *listing = listing_in_progress();

	if (!listing || !sample)
		return false;
	begin_reading(listing, 0);
	listing->hash = 1;
	listing->header.flags = is_young(&sample->header) ? LISTING_YOUNG : 0;
#pragma nounroll
	for (u32 i = 0; i < MAX_TREE_SLOTS && CALL(list_next); i++)
		BARRIER();
	if (listing->hash != sample->listed_hash && !CALL(send_listing))
		return false;
	sample->listed_hash = listing->hash;
	return listing->header.flags & LISTING_WHOLE;
}

/* A late walk can check no file's mark, so it needs the mappings of the sample's very instant. */
int list_for_late_walk(void)
{
	struct sample *sample = sample_in_progress();
	struct process_state *state;

	if (!sample || sample->is_listed)
		return 0;
	state = bpf_map_lookup_elem(MAP(PROCESSES), &sample->process_hash);
	if (!state || !state->listings_left)
		return 0;
	sample->listed_hash = state->listed_hash;
	if (!CALL(list_mappings))
		state->listings_left = 0;
	state->listed_hash = sample->listed_hash;
	sample->kept_hash = mix(sample->kept_hash, sample->listed_hash) | 1;
	return 0;
}

/* Sends the one mapping that read_mapping found, unless it did so a moment ago. */
static __always_inline void list_found_mapping(struct sample *sample, struct listing *listing)
{
	u64 id = mix(mix(sample->process_hash, sample->filtered_at_ns >> RETELL_SHIFT),
		     hash_of(&listing->mapping));

	if (was_sent(id) || !CALL(describe_file))
		return;
	listing->header.flags = is_young(&sample->header) ? LISTING_YOUNG : 0;
	listing->mappings[0] = listing->mapping;
	listing->count = 1;
	if (CALL(send_listing))
		note_sent(id);
}

/* Whether the agent may not know of what read_mapping found. The walk has what the pages say. */
static __always_inline bool may_be_news(struct sample *sample, struct walk *walk,
					struct listing *listing)
{
	struct process_state *state;

	if (walk->mapping.length == NO_PAGE || sample->is_listed)
		return !sample->is_listed;
	if (walk->mapping.length && walk->mapping.file == listing->known.file &&
	    walk->mapping.base == listing->mapping.base - listing->known.shift)
		return false;
	if ((state = bpf_map_lookup_elem(MAP(PROCESSES), &sample->process_hash))) {
		state->is_doubted = 1;
		state->listed_hash = 0;
		state->is_restless |= walk->mapping.length != 0;
	}
	return true;
}

/* Takes over from enter_mapping where the agent has not said what is at the address, or was wrong.
 * The agent must be able to name the frame, so it is told of a mapping that it may lack. */
int enter_unknown_mapping(void)
{
	struct sample *sample = sample_in_progress();
	struct listing *listing = listing_in_progress();
	struct known_version *known;
	struct version_key key;
	struct walk *walk;
	int outcome;

	if (!listing || !sample || !sample->header.pid)
		return 0;
	walk = &sample->walk;
	begin_reading(listing, __builtin_bswap64(walk->key.address));
	if ((outcome = CALL(read_mapping)) == MAPPING_UNREADABLE)
		return 0;
	if (outcome == MAPPING_NOT_CODE) {
		walk->mapping.length = 0;
		walk->file.lack = STOP_UNKNOWN_CODE;
		return 0;
	}
	key = (struct version_key){sample->header.cgroup_id, listing->mapping.file};
	known = bpf_map_lookup_elem(MAP(VERSIONS), &key);
	listing->known = known ? *known : (struct known_version){};
	/* On a network filesystem, the agent can have the file only while the process lives. */
	sample->announce |= !known;
	if (may_be_news(sample, walk, listing)) {
		/* Another file's code may have had the same addresses. */
		sample->hashes[sample->user_frames % MAX_USER_FRAMES] ^= listing->mapping.file;
		list_found_mapping(sample, listing);
	}
	BARRIER();
	walk->mapping = listing->mapping;
	walk->mapping.file = listing->known.file;
	walk->mapping.base -= listing->known.shift;
	walk->file.lack = STOP_TABLE_NOT_READY;
	enter_file(sample, walk);
	return 0;
}

#endif
