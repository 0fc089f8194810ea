/* Reading a process's mappings from the kernel's maple tree of them.
 *
 * bpf_find_vma serves one call in an interrupt, and a stack has several files. So the tree is read
 * with no lock, while other threads may change it: a node that has been replaced says so, and a VMA
 * counts only if it is this process's and has the address. */
#ifdef HAVE_VMA_TREE

#include "unwind/vmas.h"

#define MAX_TREE_HEIGHT 8
/* The low byte of a pointer to a node has the node's type. */
#define NODE_OF(pointer) ((pointer) & ~0xffULL)
#define TYPE_OF(pointer) ((pointer) >> 3 & 0xf)
#define TYPE_LEAF 1
#define TYPE_BRANCH 3
/* A node has its parent, then the last address of each slot but the last, then the slots. */
#define LEAF_PIVOTS 15
#define BRANCH_PIVOTS 9

#define NS_PER_S 1000000000ULL
/* The kernel keeps a flag above them. */
#define NANOSECOND_BITS 0x3fffffff

/* Returns what the node has for the address, and narrows `first` and `last` to that slot. */
static __always_inline u64 slot_in(struct listing *listing, u32 pivots, u64 *first, u64 *last)
{
	u64 at;

	for (at = 1; at <= pivots; at++) {
		if (listing->address <= listing->node[at]) {
			*last = listing->node[at];
			break;
		}
		*first = listing->node[at] + 1;
	}
	return listing->node[(at + pivots) % TREE_NODE_WORDS];
}

static __always_inline bool read_leaf(struct listing *listing)
{
	listing->vma = read_u64(listing->mm + MM_TREE_ROOT);
	listing->node_first = 0;
	listing->node_last = -1;
#pragma nounroll
	for (u32 i = 0; i < MAX_TREE_HEIGHT; i++) {
		u64 pointer = listing->vma;

		if (!read_kernel(listing->node, sizeof(listing->node), NODE_OF(pointer)) ||
		    NODE_OF(listing->node[0]) == NODE_OF(pointer))
			break;
		if (TYPE_OF(pointer) == TYPE_LEAF)
			return true;
		if (TYPE_OF(pointer) != TYPE_BRANCH)
			break;
		listing->vma =
			slot_in(listing, BRANCH_PIVOTS, &listing->node_first, &listing->node_last);
		BARRIER();
	}
	listing->node_first = -1;
	return false;
}

/* Sets `vma` and `last`, and says whether it could. */
int find_vma(void)
{
	struct listing *listing = listing_in_progress();
	u64 first;

	if (!listing)
		return false;
	if ((listing->address < listing->node_first || listing->address > listing->node_last) &&
	    !read_leaf(listing))
		return false;
	BARRIER();
	listing->last = listing->node_last;
	listing->vma = slot_in(listing, LEAF_PIVOTS, &first, &listing->last);
	return true;
}

int maps_below_4_gb(void)
{
	struct listing *listing = listing_in_progress();

	if (!listing)
		return false;
	begin_reading(listing, 0);
	return CALL(find_vma) && (listing->vma || !((listing->last + 1) >> 32));
}

/* Programs put a copy of their code in its place, to have it in huge pages. The agent's
 * moved_code.py has the last word on whether this is one. */
static __always_inline u64 code_start_if_moved(struct listing *listing)
{
	u64 start = read_u64(listing->mm + MM_START_CODE), end = read_u64(listing->mm + MM_END_CODE);
	struct mapping *mapping = &listing->mapping;

	return mapping->start < end && mapping->start + mapping->length > start ? start : 0;
}

static __always_inline u64 time_at(u64 seconds, u64 nanoseconds)
{
	return read_u64(seconds) * NS_PER_S + (read_u32(nanoseconds) & NANOSECOND_BITS);
}

/* The hash of its name tells hard links apart. */
static __always_inline u64 read_version(struct listing *listing)
{
	u64 inode = read_u64(listing->vm_file + FILE_INODE);
	u64 hash = read_u32(read_u64(listing->vm_file + FILE_DENTRY) + DENTRY_NAME_HASH);
	struct file_header *file = &listing->file;

	file->device = read_u32(read_u64(inode + INODE_SB) + SB_DEVICE);
	file->inode = read_u64(inode + INODE_NUMBER);
	file->size = read_u64(inode + INODE_SIZE);
	file->modified_ns = time_at(inode + INODE_MTIME_S, inode + INODE_MTIME_NS);
	file->changed_ns = time_at(inode + INODE_CTIME_S, inode + INODE_CTIME_NS);
	hash = mix(mix(hash << 32 | file->device, file->inode), file->flags);
	/* A JIT compiler's shared memory changes all the time. */
	if (file->flags & FILE_SHARED)
		return hash;
	return mix(mix(mix(hash, file->size), file->modified_ns), file->changed_ns);
}

/* Sets `last`, and for code `mapping` and what the file's header says of the inode. */
int read_mapping(void)
{
	struct listing *listing = listing_in_progress();
	struct mapping *mapping;
	u64 code_start;

	if (!listing || !CALL(find_vma))
		return MAPPING_UNREADABLE;
	if (!listing->vma || !((listing->vm_flags = read_u64(listing->vma + VMA_FLAGS)) & VM_EXEC))
		return MAPPING_NOT_CODE;
	mapping = &listing->mapping;
	mapping->start = read_u64(listing->vma + VMA_START);
	mapping->length = read_u64(listing->vma + VMA_END) - mapping->start;
	if (read_u64(listing->vma + VMA_MM) != listing->mm ||
	    listing->address - mapping->start >= mapping->length)
		return MAPPING_UNREADABLE;
	mapping->base = mapping->start - read_u64(listing->vma + VMA_PAGE_OFFSET) * PAGE_BYTES;
	listing->vm_file = read_u64(listing->vma + VMA_FILE);
	listing->file.flags = listing->vm_flags & VM_MAYSHARE ? FILE_SHARED : 0;
	if ((!listing->vm_file || (listing->vm_flags & VM_HUGETLB)) &&
	    (code_start = code_start_if_moved(listing))) {
		listing->vm_file = read_u64(listing->mm + MM_EXE_FILE);
		listing->file.flags = FILE_MOVED;
		mapping->base = code_start;
	}
	BARRIER();
	if (listing->vm_file) {
		mapping->file = read_version(listing);
	} else if (mapping->start == read_u64(listing->mm + MM_VDSO)) {
		mapping->file = mapping->start >> 32 ? VERSION_VDSO : VERSION_VDSO_32;
		mapping->base = mapping->start;
	} else {
		mapping->file = VERSION_ANONYMOUS;
		mapping->base = 0;
	}
	return MAPPING_FOUND;
}

#endif
