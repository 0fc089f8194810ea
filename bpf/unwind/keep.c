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
#define MAX_PAGES (MAX_OWN_BYTES / KEPT_PAGE_BYTES + 2)
#define MAX_STACK_BYTES (64 << 20)
#define RED_ZONE_BYTES 128
/* The agent holds a page for longer than 2^26 ns. */
#define RESEND_SHIFT 26
#define MOST_COUNTED_WORDS 256
#define LARGEST_MARKER 255

static __always_inline struct keeping *keeping_in_progress(void)
{
	return array_entry(MAP(KEEPING), 0);
}

/* Zero stays, since it ends a stack. All else that is no address, nor small enough, becomes one. */
static __always_inline u64 without_data(u64 word, struct keeping *keeping)
{
	u64 is_address = at_most(keeping->lowest_address, word) & at_most(word >> ADDRESS_BITS, 0);
	u64 stays = is_address | (at_most(word, keeping->largest_number) & ~(word >> 63));

	return (word & -stays) | (1 & ~stays);
}

/* A signal's handler may run on a stack apart. The thread's own is then kept too, from the lowest
 * place that the other points to, since the interrupted frame's is among those. */
int find_own_stack(void)
{
	struct keeping *keeping = keeping_in_progress();

	if (!keeping)
		return 0;
#pragma nounroll
	for (u32 i = 0; i < KEPT_PAGE_WORDS; i++) {
		u64 start = keeping->page.words[i] - RED_ZONE_BYTES;
		u64 is_lower = at_most(start, keeping->starts[1]) &
			       at_most(keeping->ends[1] - MAX_OWN_BYTES, start);

		keeping->starts[1] += (start - keeping->starts[1]) & -is_lower;
	}
	return 0;
}

/* The outer frames seldom change, so a page that went a moment ago goes without its words. */
static __always_inline bool send_page(struct sample *sample, struct kept_page *page)
{
	u64 id = mix(page->hash, sample->filtered_at_ns >> RESEND_SHIFT);
	void *ring = MAP(KEPT_RING);
	u32 sent = 1;

	page->tag = RECORD_KEPT_PAGE;
	page->stack_id = sample->header.stack_id;
	if (bpf_map_lookup_elem(MAP(KEPT_PAGES), &id))
		return !bpf_ringbuf_output(ring, page, sizeof(*page) - KEPT_PAGE_BYTES, BPF_RB_NO_WAKEUP);
	if (bpf_ringbuf_output(ring, page, sizeof(*page), BPF_RB_NO_WAKEUP))
		return false;
	bpf_map_update_elem(MAP(KEPT_PAGES), &id, &sent, BPF_ANY);
	return true;
}

/* Hashes the next page, and sends it if that is wanted. One that is not in memory is passed over. */
int keep_page(void)
{
	struct sample *sample = sample_in_progress();
	struct keeping *keeping = keeping_in_progress();
	struct kept_page *page;
	u64 hash, unused_bytes;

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
#pragma nounroll
	for (u32 i = 0; i < KEPT_PAGE_WORDS; i++) {
		page->words[i] = without_data(page->words[i], keeping);
		hash = mix(hash, page->words[i]);
	}
	if (keeping->seeks_own_stack)
		CALL(find_own_stack);
	keeping->hash = mix(keeping->hash, hash);
	page->hash = hash;
	if (keeping->is_sending)
		keeping->has_failed |= !send_page(sample, page);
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
	keeping->seeks_own_stack = 0;
	keeping->next = keeping->starts[1];
	for (u32 i = 0; i < MAX_PAGES && keeping->next < keeping->ends[1]; i++)
		CALL(keep_page);
	return 0;
}

/* Its thread pointer then points to itself. */
static __always_inline bool has_c_library(struct sample *sample)
{
	return user_u64(sample->walk.thread_pointer) == sample->walk.thread_pointer;
}

/* The first thread's stack ends where its arguments begin. Any other's ends at its thread pointer,
 * if a C library has made it. A process that was forked by such a thread goes on with its stack. */
static __always_inline u64 end_of_own_stack(struct sample *sample, u64 sp)
{
	u64 ids = bpf_get_current_pid_tgid(), first_end = sample->header.start_stack + sizeof(u64);
	u64 pointer = sample->walk.thread_pointer;
	bool is_first = (u32)ids == ids >> 32;

	if (is_first && (first_end - sp <= MAX_STACK_BYTES || pointer - sp > MAX_OWN_BYTES))
		return first_end;
	return has_c_library(sample) ? pointer : first_end;
}

static __always_inline void choose_parts(struct sample *sample, struct keeping *keeping)
{
	u64 sp = REGISTERS(&sample->walk)->sp, last_sp = sample->walk.sp;
	u64 own_end = end_of_own_stack(sample, sp), bytes = own_end - sp;

	keeping->stack.is_whole = bytes <= MAX_OWN_BYTES;
	keeping->seeks_own_stack = bytes > MAX_STACK_BYTES;
	if (!keeping->stack.is_whole)
		bytes = keeping->seeks_own_stack ? MAX_OTHER_BYTES : MAX_OWN_BYTES;
	/* With no C library this is Go, whose frame pointers lead to the end. Other stacks lie beyond. */
	if (last_sp - sp - 1 < bytes && keeping->seeks_own_stack && !sample->walk.fp &&
	    !has_c_library(sample))
		bytes = last_sp - sp + RED_ZONE_BYTES;
	keeping->starts[0] = sp - RED_ZONE_BYTES;
	keeping->ends[0] = sp + bytes;
	keeping->starts[1] = keeping->ends[1] = own_end;
	if (!keeping->stack.is_whole && !keeping->seeks_own_stack) {
		/* One outer frame may be all that makes it long, as in Ruby's threads. */
		keeping->starts[1] = (own_end - MAX_OTHER_BYTES) & -KEPT_PAGE_BYTES;
	} else if (last_sp - sp > bytes && own_end - last_sp > MAX_STACK_BYTES) {
		/* The walk went on to a third, as from Go's own stack to a goroutine's. */
		keeping->starts[1] = (last_sp - MAX_OTHER_BYTES) & -KEPT_PAGE_BYTES;
		keeping->ends[1] = last_sp + KEPT_PAGE_BYTES;
		keeping->stack.is_whole = keeping->seeks_own_stack = 0;
	}
}

static __always_inline bool has_room(struct sample *sample, u64 bytes)
{
	u64 *refused = array_entry(MAP(KEEPING_REFUSED), 0);

	if (!refused || *refused >> sample->header.cgroup_id % KEEPING_GROUPS & 1)
		return false;
	return bpf_ringbuf_query(MAP(KEPT_RING), BPF_RB_AVAIL_DATA) + bytes <
	       bpf_ringbuf_query(MAP(KEPT_RING), BPF_RB_RING_SIZE);
}

/* The late walk then takes that frame for the leaf. */
static __always_inline void skip_to_resumption(struct walk *walk)
{
	struct registers *regs = REGISTERS(walk);

	regs->ip = walk->resumption.ip;
	regs->sp = walk->resumption.sp;
	regs->fp = walk->resumption.fp;
	regs->cx = walk->leaf.is_at_clone = walk->leaf.way.kind = 0;
	regs->system_call = -1;
}

/* After a walk that lacked a table: sets the sample's `kept_hash`, unless there is no room. */
int hash_kept_stack(void)
{
	struct sample *sample = sample_in_progress();
	struct keeping *keeping = keeping_in_progress();
	u64 sp, end_code;
	bool is_low;

	if (!sample || !keeping)
		return 0;
	if ((keeping->stack.first_frame = sample->walk.resumption.frames))
		skip_to_resumption(&sample->walk);
	BARRIER();
	choose_parts(sample, keeping);
	BARRIER();
	sp = REGISTERS(&sample->walk)->sp;
	if (!has_room(sample, keeping->ends[0] - sp + MAX_OTHER_BYTES))
		return 0;

	/* Few processes map anything low down: a program at a fixed address does, and a JVM. */
	end_code = read_u64(read_u64(bpf_get_current_task() + TASK_MM) + MM_END_CODE);
	is_low = !((end_code & sp) >> 32) || CALL(maps_below_4_gb);
	keeping->lowest_address = is_low ? 1 << 16 : 1ULL << 32;
	/* V8 marks frames with small numbers. Elsewhere those would only make stacks differ. */
	keeping->largest_number = sample->walk.has_runtimes || sample->walk.is_unheard_of ? LARGEST_MARKER : 0;
	keeping->stack.thread_pointer = sample->walk.thread_pointer;
	keeping->stack.leaf = sample->walk.leaf;
	keeping->stack.leaf.bytes = user_u64(REGISTERS(&sample->walk)->ip);
	bpf_probe_read_kernel(keeping->stack.registers, sizeof(struct registers),
			      sample->walk.registers);
	BARRIER();
	for (u32 i = 0; i < GENERAL_REGISTERS; i++)
		keeping->stack.registers[i] =
			without_data(keeping->stack.registers[i], keeping);
	/* OpenSSL counts a frame's words in it: see RULE_INDEXED. */
	if (REGISTERS(&sample->walk)->r9 <= MOST_COUNTED_WORDS)
		REGISTERS(&keeping->stack)->r9 = REGISTERS(&sample->walk)->r9;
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
