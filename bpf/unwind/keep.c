/* Keeping a stack that lacks a table, for the agent to finish with late.c once it has one.
 *
 * An unwinder has a use only for addresses. So a word that can't be one is replaced before it leaves
 * the kernel, which takes out most of the program's data. Stacks that then look alike unwind alike,
 * and get one id: a thread that keeps blocking in one place is sent once, and counted as any other. */
#include "include/ring.h"
#include "unwind/walk.h"

#if defined(HAVE_BTF) && defined(FLEETPROF_X86_64)

/* Of a thread's own stack, and of one whose end is not known, such as a coroutine's. */
#define MAX_OWN_BYTES (256 << 10)
#define MAX_OTHER_BYTES (32 << 10)
#define MAX_PAGES ((MAX_OWN_BYTES + MAX_OTHER_BYTES) / KEPT_PAGE_BYTES + 4)
#define MAX_STACK_BYTES (64 << 20)
#define RED_ZONE_BYTES 128
#define GENERAL_REGISTERS 15
#define ADDRESS_BITS 47

static __always_inline struct keeping *keeping_in_progress(void)
{
	return array_entry(MAP(KEEPING), 0);
}

/* Zero stays, since it ends a stack. All else that is no address becomes one. */
static __always_inline u64 without_data(u64 word, u64 lowest_address)
{
	u64 is_address = at_most(lowest_address, word) & at_most(word >> ADDRESS_BITS, 0);
	u64 is_set = word | -word;

	OPAQUE(is_set);
	return (word & -is_address) | (is_set >> 63 & ~is_address);
}

/* Hashes the next page, and sends it if that is wanted. One that is not in memory is passed over. */
int keep_page(void)
{
	struct sample *sample = sample_in_progress();
	struct keeping *keeping = keeping_in_progress();
	void *ring = MAP(KEPT_RING);
	struct kept_page *page;
	u64 hash, lowest_address, unused_bytes;

	if (!sample || !keeping)
		return 0;
	page = &keeping->page;
	page->address = keeping->next & -KEPT_PAGE_BYTES;
	unused_bytes = keeping->next % KEPT_PAGE_BYTES;
	keeping->next = page->address + KEPT_PAGE_BYTES;
	if (!READ_USER(page->words, KEPT_PAGE_BYTES, page->address))
		return 0;
	/* A read that fails leaves zeros. */
	(void)READ_USER(page->words, unused_bytes, -1ULL);
	hash = mix(sample->process_hash, page->address);
	lowest_address = keeping->lowest_address;
#pragma nounroll
	for (u32 i = 0; i < KEPT_PAGE_WORDS; i++) {
		page->words[i] = without_data(page->words[i], lowest_address);
		hash = mix(hash, page->words[i]);
	}
	keeping->hash = mix(keeping->hash, hash);
	if (keeping->is_sending) {
		page->tag = RECORD_KEPT_PAGE;
		page->stack_id = sample->header.stack_id;
		page->hash = hash;
		keeping->has_failed |= !!bpf_ringbuf_output(ring, page, sizeof(*page), BPF_RB_NO_WAKEUP);
	}
	return 0;
}

int keep_pages(void)
{
	struct keeping *keeping = keeping_in_progress();

	if (!keeping)
		return 0;
	keeping->next = keeping->starts[0];
	for (u32 i = 0; i < MAX_PAGES && keeping->next < keeping->ends[0]; i++)
		CALL(keep_page);
	BARRIER();
	keeping->next = keeping->starts[1];
	for (u32 i = 0; i < MAX_PAGES && keeping->next < keeping->ends[1]; i++)
		CALL(keep_page);
	return 0;
}

/* The first thread's stack ends where its arguments begin, and any other's at its thread pointer. */
static __always_inline u64 end_of_stack(struct sample *sample, u64 sp)
{
	u64 bytes = sample->header.start_stack + sizeof(u64) - sp;

	if (bytes > sample->walk.thread_pointer - sp)
		bytes = sample->walk.thread_pointer - sp;
	if (bytes > MAX_STACK_BYTES)
		return sp + MAX_OTHER_BYTES;
	return sp + (bytes < MAX_OWN_BYTES ? bytes : MAX_OWN_BYTES);
}

static __always_inline bool has_room(struct sample *sample, u64 bytes)
{
	u64 *refused = array_entry(MAP(KEEPING_REFUSED), 0);

	if (!refused || *refused >> sample->header.cgroup_id % KEEPING_GROUPS & 1)
		return false;
	return bpf_ringbuf_query(MAP(KEPT_RING), BPF_RB_AVAIL_DATA) + bytes <
	       bpf_ringbuf_query(MAP(KEPT_RING), BPF_RB_RING_SIZE);
}

/* After a walk that lacked a table: sets the sample's `kept_hash`, unless there is no room. */
int hash_kept_stack(void)
{
	struct sample *sample = sample_in_progress();
	struct keeping *keeping = keeping_in_progress();
	u64 sp, last_sp, end_code;

	if (!sample || !keeping)
		return 0;
	sp = REGISTERS(&sample->walk)->sp;
	last_sp = sample->walk.sp;
	keeping->starts[0] = sp - RED_ZONE_BYTES;
	keeping->ends[0] = end_of_stack(sample, sp);
	keeping->starts[1] = keeping->ends[1] = 0;
	/* The walk has gone on to another stack, as from Go's own to a goroutine's. */
	if (last_sp - sp > keeping->ends[0] - sp) {
		keeping->starts[1] = (last_sp - MAX_OTHER_BYTES / 2) & -KEPT_PAGE_BYTES;
		keeping->ends[1] = end_of_stack(sample, last_sp);
	}
	BARRIER();
	if (!has_room(sample, keeping->ends[0] - sp + keeping->ends[1] - keeping->starts[1] +
				      4 * sizeof(struct kept_page)))
		return 0;

	/* Nothing is mapped low down, but where the program itself is. */
	end_code = read_u64(read_u64(bpf_get_current_task() + TASK_MM) + MM_END_CODE);
	keeping->lowest_address = (end_code & sp) >> 32 ? 1ULL << 32 : 1 << 16;
	keeping->stack.thread_pointer = sample->walk.thread_pointer;
	bpf_probe_read_kernel(keeping->stack.registers, sizeof(struct registers),
			      sample->walk.registers);
	BARRIER();
	for (u32 i = 0; i < GENERAL_REGISTERS; i++)
		keeping->stack.registers[i] =
			without_data(keeping->stack.registers[i], keeping->lowest_address);
	keeping->hash = mix(sp, REGISTERS(&keeping->stack)->fp);
	keeping->is_sending = 0;
	CALL(keep_pages);
	sample->kept_hash = keeping->hash | 1;
	return 0;
}

/* Sends what was hashed, under the id in the sample's header. */
int send_kept_stack(void)
{
	struct sample *sample = sample_in_progress();
	struct keeping *keeping = keeping_in_progress();
	void *ring = MAP(KEPT_RING);

	if (!sample || !keeping)
		return 0;
	keeping->is_sending = 1;
	keeping->has_failed = 0;
	CALL(keep_pages);
	keeping->stack.tag = RECORD_KEPT_STACK;
	keeping->stack.stack_id = sample->header.stack_id;
	keeping->stack.by_tables = STACK_BY_TABLES;
	keeping->stack.depth_wanted = sample->kept_depth;
	keeping->stack.may_guess = sample->kept_may_guess;
	if (!keeping->has_failed)
		bpf_ringbuf_output(ring, &keeping->stack, sizeof(keeping->stack),
				   waking_for(ring, false));
	return 0;
}

#endif
