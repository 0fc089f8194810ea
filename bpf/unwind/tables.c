/* Unwinding the user stack by table, for x86-64. A frame that has no row is left as guesses.c says,
 * and the walk goes on by table from there. It is complete only at a known entry: a zero where a
 * frame pointer or a return address should be is as often a stray one. */
#include "unwind/walk.h"

#if defined(HAVE_BTF) && defined(FLEETPROF_X86_64)

#include "unwind/mappings.h"
#include "unwind/rows_shared.h"
#include "unwind/saved_registers.h"

/* More would make loading slower, and fewer would make a sample dearer. */
#define TABLE_STEPS_PER_CALL 16
#define IN_DOUBT 2
/* How much may be read ahead in one walk, in instructions. */
#define MOST_STEPS_AHEAD 256
/* The usual limit on the first thread's stack. */
#define MAIN_STACK_BYTES (8 << 20)
/* How far below its first stack pointer a program's entry code may have aligned it. */
#define ENTRY_BYTES 32

#define SYS_CLONE 56
#define SYS_CLONE3 435
/* The instructions after it that tell the child from the parent. */
#define CLONE_TEST_BYTES 8
/* mov $number, %eax; syscall. */
#define CLONE_CODE(number) (0x050f00000000b8ULL | (number) << 8)
/* musl's: mov %rcx, (%rsi); syscall. */
#define MUSL_CLONE_CODE 0x050f0e8948ULL
#define UCONTEXT_FP 120
#define UCONTEXT_SP_AND_IP 160

#define KIND_OF(rule) ((rule) & ((1 << RULE_KIND_BITS) - 1))
#define FP_OF(rule) ((rule) >> RULE_KIND_BITS & ((1 << RULE_FP_BITS) - 1))
#define VALUE_OF(rule) ((s64)(s32)(rule) >> (32 - RULE_VALUE_BITS))
#define RULE(kind, value) ((kind) | (value) << (32 - RULE_VALUE_BITS))

/* After a guess, whatever goes wrong is put down to what made the guess necessary. */
static __always_inline bool lose_the_way(struct sample *sample, struct walk *walk, u32 cause)
{
	return end_walk(sample, STOPPED(walk->guessed_for ?: cause));
}

/* Whether the leaf is in a clone that gives the child a stack of its own, or has just come back
 * from one. The same instructions then run on two stacks, so no row can describe them. */
static __always_inline bool is_at_clone(struct registers *regs)
{
	u64 number = regs->system_call, code;

	if (number == SYS_CLONE)
		return regs->si;
	/* A system call leaves its return address in cx. A clone3 through syscall() is a fork. */
	if ((regs->system_call >= 0 && number != SYS_CLONE3) || regs->ip - regs->cx > CLONE_TEST_BYTES ||
	    !READ_USER(&code, 8, regs->cx - 8))
		return false;
	return code >> 8 == CLONE_CODE(SYS_CLONE3) || code >> 24 == MUSL_CLONE_CODE ||
	       (code >> 8 == CLONE_CODE(SYS_CLONE) && regs->si);
}

int begin_by_tables(void)
{
	struct sample *sample = sample_in_progress();
	struct registers *regs;
	struct walk *walk;

	if (!sample)
		return false;
	walk = &sample->walk;
	regs = REGISTERS(walk);
	/* A system call, too, can be the last instruction of a function. But the kernel may be about
	 * to return elsewhere: to a signal's handler, or to a new program. */
	walk->after_call = regs->system_call >= 0 && regs->cx == regs->ip;
	walk->in_chain = walk->guessed_for = walk->mapping.length = walk->is_unheard_of = 0;
	walk->bx_at = walk->context_at = walk->interrupted_frame = 0;
	walk->ahead.steps_left = MOST_STEPS_AHEAD;
	walk->is_settled = !sample->has_changed;
	walk->key.prefix_bits = 8 * (sizeof(walk->key) - sizeof(walk->key.prefix_bits));
	walk->key.pid = sample->header.pid;
	walk->key.start_ns = sample->header.start_ns;
	walk->key.exec_count = sample->header.exec_count;
	if (!IS_LATE)
		walk->leaf.is_at_clone = walk->leaf.way.kind = 0;
	walk->leaf.is_at_clone |= is_at_clone(regs);
	if ((walk->leaf.is_at_clone && !regs->ax) || regs->sp == sample->header.start_stack) {
		add_frame(sample, regs->ip);
		return end_walk(sample, STACK_REACHED_NULL);
	}
	return true;
}

/* What is known of code that its binary does not describe: the C libraries' own assembly. */
static __always_inline u32 rule_without_row(struct sample *sample, struct walk *walk)
{
	if (sample->header.start_stack - walk->sp <= ENTRY_BYTES)
		return RULE_OUTERMOST;
	return walk->leaf.is_at_clone && !sample->user_frames ? RULE(RULE_SP, 8) : RULE_NONE;
}

/* Returns 0, 1 or IN_DOUBT. A chain of calls is too short for it to call leave_by_guess itself. */
int leave_without_row(void)
{
	struct sample *sample = sample_in_progress();
	struct walk *walk;
	u32 lack;

	if (!sample)
		return false;
	walk = &sample->walk;
	lack = walk->guessed_for = walk->file.lack;
	/* Generated code may be that of a runtime which has yet to adopt the process. */
	if (lack == STOP_TABLE_NOT_READY || (walk->is_unheard_of && !walk->is_adopted &&
					     (lack == STOP_BROKEN_CHAIN || walk->rule == RULE_CHAINED))) {
		note_lack(sample, walk);
		if (sample->user_frames == 1 && !IS_LATE)
			CALL(read_leaf_ahead);
	}
	/* Frame pointers are the rule for JIT code, and elsewhere a guess. */
	if (lack != STOP_BROKEN_CHAIN && !sample->sure_frames) {
		sample->sure_frames = sample->user_frames;
		sample->sure_flags = STACK_BY_TABLES | STOPPED(lack);
		if (!sample->may_guess)
			return end_walk(sample, STOPPED(lack));
	}
	BARRIER();
	walk->ahead.is_chained = walk->file.lack == STOP_BROKEN_CHAIN || walk->rule == RULE_CHAINED;
	if (!walk->lacks_table && (!(walk->in_chain & walk->ahead.is_chained) ||
				   is_of_unknown_compiler(walk) || may_be_hotspots_frame(walk)))
		return IN_DOUBT;
	walk->cfa = walk->fp + 16;
	walk->after_call = 1;
	if ((walk->fp & 7) || !read_stack(walk, &walk->fp, 2, walk->fp) || !walk->ip)
		return end_walk(sample, STOPPED(walk->guessed_for));
	return true;
}

/* Nor did a call come before a return address that the kernel or makecontext put on a stack. */
static __always_inline void undo_call(struct sample *sample, struct walk *walk)
{
	sample->user_frames--;
	add_frame(sample, walk->ip + at_most(1, sample->user_frames));
}

static __always_inline bool leave_signal_frame(struct sample *sample, struct walk *walk)
{
	u64 saved[2];

	undo_call(sample, walk);
	if (!READ_USER(saved, sizeof(saved), walk->sp + UCONTEXT_SP_AND_IP))
		return lose_the_way(sample, walk, STOP_UNREADABLE_STACK);
	walk->context_at = walk->sp;
	walk->interrupted_frame = sample->user_frames;
	walk->fp_at = walk->sp + UCONTEXT_FP;
	walk->cfa = saved[0];
	walk->ip = saved[1];
	walk->in_chain = walk->after_call = walk->bx_at = 0;
	return true;
}

/* Rows say where rbx is saved. Any other register is known where the thread was interrupted, and
 * one call out: assembly that keeps its CFA in one calls only its own functions, which spare it. */
static __always_inline bool read_register(struct sample *sample, struct walk *walk, u64 number)
{
	if (number == DWARF_BX && walk->bx_at)
		return READ_USER(&walk->word, sizeof(walk->word), walk->bx_at);
	walk->word = interrupted_register(walk, number);
	return number == DWARF_BX || calls_from_interrupt(sample) <= 1;
}

/* For all but RULE_SP and RULE_FP. */
int find_unusual_cfa(void)
{
	struct sample *sample = sample_in_progress();
	struct walk *walk;
	u64 kind, low;
	s64 high;

	if (!sample)
		return false;
	walk = &sample->walk;
	kind = KIND_OF(walk->rule);
	low = VALUE_OF(walk->rule) & 15;
	high = VALUE_OF(walk->rule) >> 4;
	if (kind == RULE_OUTERMOST && (low != BEFORE_ENTRY || walk->after_call)) {
		if (low == BEFORE_ENTRY)
			undo_call(sample, walk);
		return end_walk(sample, STACK_REACHED_NULL);
	}
	if (kind == RULE_OUTERMOST) {
		walk->cfa = walk->sp + 8;
	} else if (kind == RULE_SWITCH) {
		walk->cfa = walk->fp + VALUE_OF(walk->rule);
	} else if (kind == RULE_PLT) {
		walk->cfa = walk->sp + 8 + 8 * at_most(low, walk->ip & 15);
	} else if (kind == RULE_FP_DEREF || kind == RULE_SP_DEREF) {
		walk->cfa = user_u64((kind == RULE_FP_DEREF ? walk->fp : walk->sp) + high) + 8 * low;
	} else if (kind == RULE_UNSUPPORTED || !read_register(sample, walk, low)) {
		return end_walk(sample, STOPPED(STOP_UNSUPPORTED_RULE));
	} else if (kind == RULE_INDEXED) {
		walk->cfa = user_u64(walk->sp + 8 * walk->word + high) + 8;
	} else {
		walk->cfa = (kind == RULE_REGISTER ? walk->word : walk->sp) + high;
	}
	return true;
}

/* Some libraries begin a fiber with a null return address. Wrong rows find zeros as well, but not
 * where one belongs: behind a function that never returns, on a stack of the program's own. */
static __always_inline bool end_at_null(struct sample *sample, struct walk *walk)
{
	if (KIND_OF(walk->rule) <= RULE_FP && (VALUE_OF(walk->rule) & NOTE_MASK) == NOTE_NO_RETURN &&
	    !(walk->cfa & 15) && sample->header.start_stack - walk->cfa > MAIN_STACK_BYTES)
		return end_walk(sample, STACK_REACHED_NULL);
	return lose_the_way(sample, walk, STOP_UNREADABLE_STACK);
}

/* The frame pointer comes along where it lies next to the return
 * address, and is otherwise read only when a later frame needs it. */
static __always_inline bool leave_by_rule(struct sample *sample, struct walk *walk)
{
	u32 slot, kind = KIND_OF(walk->rule);
	bool was_read;

	if (kind <= RULE_FP) {
		u64 note = VALUE_OF(walk->rule) & NOTE_MASK;

		walk->cfa = (kind == RULE_SP ? walk->sp : walk->fp) + VALUE_OF(walk->rule) - note;
		walk->bx_at += (walk->cfa - 8 - 8 * note - walk->bx_at) * at_most(1, note);
	} else if (!CALL(find_unusual_cfa)) {
		return false;
	} else if (kind == RULE_RETURN_IN_REGISTER) {
		walk->ip = walk->word;
		return walk->after_call = 1;
	}
	slot = FP_OF(*(volatile u32 *)&walk->rule);
	if (slot == 2) {
		walk->fp_at = 0;
		was_read = read_stack(walk, &walk->fp, 2, walk->cfa - 16);
	} else {
		if (slot == FP_LOST)
			walk->fp = walk->fp_at = 0;
		else if (slot != FP_UNCHANGED)
			walk->fp_at = slot == FP_AT_FP ? walk->fp : walk->cfa - 8 * slot;
		was_read = read_stack(walk, &walk->ip, 1, walk->cfa - 8);
	}
	if (!was_read)
		return lose_the_way(sample, walk, STOP_UNREADABLE_STACK);
	if (!walk->ip)
		return end_at_null(sample, walk);
	walk->in_chain = 0;
	walk->after_call = 1;
	return true;
}

/* Sets the walk's rule, and where that is RULE_NONE, its file's `lack`. */
static __always_inline bool find_rule(struct sample *sample, struct walk *walk)
{
	walk->rule = RULE_NONE;
	if (walk->ip - walk->after_call - walk->mapping.start >= walk->mapping.length)
		enter_mapping(sample, walk, walk->ip - walk->after_call);
	if (walk->file.table) {
		walk->file.lack = STOP_TABLE_NOT_READY;
		if (!find_row(walk, walk->ip - walk->after_call - walk->mapping.base))
			return true;
		walk->rule = walk->row >> 32;
		walk->file.lack = STOP_NO_UNWIND_INFO;
		if (KIND_OF(walk->rule) != RULE_NONE)
			return true;
	}
	if (walk->file.lack == STOP_NO_UNWIND_INFO) {
		walk->rule = rule_without_row(sample, walk);
	} else if (walk->file.lack == STOP_UNKNOWN_CODE) {
		/* Code that is also writable does not count in the size that the kernel keeps. */
		if (!walk->guessed_for)
			announce_again(sample);
		if (sample->user_frames)
			return lose_the_way(sample, walk, STOP_UNKNOWN_CODE);
	}
	return true;
}

static __always_inline bool leave_frame(struct sample *sample, struct walk *walk)
{
	u32 kind;

	if (!find_rule(sample, walk))
		return false;
	BARRIER();
	/* The agent takes one from every address but the leaf's. A signal interrupts no call. */
	add_frame(sample, walk->ip + (at_most(1, sample->user_frames) & ~walk->after_call));
	kind = KIND_OF(walk->rule);
	if (kind != RULE_SP || FP_OF(walk->rule) == FP_AT_FP)
		frame_pointer_of(walk);
	BARRIER();
	kind = KIND_OF(walk->rule);
	if (kind == RULE_NONE || kind == RULE_CHAINED) {
		int outcome = CALL(leave_without_row);

		return outcome == IN_DOUBT ? CALL(leave_by_guess) : outcome;
	}
	if (kind == RULE_SIGNAL)
		return leave_signal_frame(sample, walk);
	return leave_by_rule(sample, walk);
}

static __always_inline bool take_step(struct sample *sample, struct walk *walk)
{
	if (!leave_frame(sample, walk))
		return false;
	BARRIER();
	walk->hops += at_most(walk->cfa, walk->sp);
	return finish_step(sample, walk, walk->guessed_for ?: STOP_UNREADABLE_STACK);
}

int walk_tables(void)
{
	struct sample *sample = sample_in_progress();

	if (!sample)
		return false;
#pragma nounroll
	for (u32 i = 0; i < TABLE_STEPS_PER_CALL; i++) {
		AFRESH(sample);
		if (!take_step(sample, &sample->walk))
			return false;
		if (sample->walk.has_runtimes && find_owner(&sample->walk))
			break;
	}
	return true;
}

#endif
