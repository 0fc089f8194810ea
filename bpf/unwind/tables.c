/* Unwinding the user stack by table, for x86-64. A frame that has no row is left by its frame
 * pointer, and the walk goes on by table from there. Only addresses leave the kernel. */
#include "unwind/walk.h"

#if defined(HAVE_BTF) && defined(FLEETPROF_X86_64)

#include "unwind/mappings.h"
#include "unwind/rows_shared.h"

/* More would make loading slower, and fewer would make a sample dearer. */
#define TABLE_STEPS_PER_CALL 16
/* A register that points further above the stack pointer than this is not a frame pointer. */
#define MAX_FRAME_BYTES (8 << 20)
/* How far below its first stack pointer a program's entry code may have aligned it. */
#define ENTRY_BYTES 32

#define SYS_CLONE 56
#define SYS_CLONE3 435
/* The instructions after it that tell the child from the parent. */
#define CLONE_TEST_BYTES 8
/* mov $15, %rax; and the first byte of a syscall. */
#define SIGRETURN_CODE 0x0f0000000fc0c748ULL
/* mov $number, %eax; syscall. */
#define CLONE_CODE(number) (0x050f00000000b8ULL | (number) << 8)
#define UCONTEXT_FP 120
#define UCONTEXT_SP_AND_IP 160
/* For each of DWARF's register numbers, a nibble with its place in struct registers. */
#define REGISTER_PLACES 0x01236789f4ed5bcaULL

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

	/* A system call leaves its return address in cx. */
	if (regs->system_call < 0) {
		if (regs->ip - regs->cx > CLONE_TEST_BYTES || !READ_USER(&code, 8, regs->cx - 8))
			return false;
		number = code >> 16 & 0xffff;
		if (code >> 8 != CLONE_CODE(number))
			return false;
	}
	return number == SYS_CLONE3 || (number == SYS_CLONE && regs->si);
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
	/* A system call, too, can be the last instruction of a function. */
	walk->after_call = regs->system_call >= 0;
	walk->in_chain = walk->guessed_for = walk->mapping.length = 0;
	walk->is_settled = !sample->has_changed;
	walk->key.prefix_bits = 8 * (sizeof(walk->key) - sizeof(walk->key.prefix_bits));
	walk->key.pid = sample->header.pid;
	walk->key.start_ns = sample->header.start_ns;
	walk->key.exec_count = sample->header.exec_count;
	walk->at_clone = is_at_clone(regs);
	if (walk->at_clone && !regs->ax) {
		add_frame(sample, regs->ip);
		return end_walk(sample, STACK_REACHED_NULL);
	}
	return true;
}

/* What is known of code that its binary does not describe: the C libraries' own assembly. */
static __always_inline u32 rule_without_row(struct sample *sample, struct walk *walk)
{
	u64 code;

	if (sample->header.start_stack - walk->sp <= ENTRY_BYTES)
		return RULE_OUTERMOST;
	if (walk->at_clone)
		return RULE(RULE_SP, 8);
	if (READ_USER(&code, sizeof(code), walk->ip) && code == SIGRETURN_CODE)
		return RULE_SIGNAL;
	return RULE_NONE;
}

static __always_inline bool leave_by_frame_pointer(struct sample *sample, struct walk *walk)
{
	u32 lack = walk->file.lack;

	walk->guessed_for = lack;
	if (lack == STOP_TABLE_NOT_READY && !walk->lacks_table) {
		walk->lacks_table = 1;
		walk->lacked_file = walk->mapping.file;
	}
	/* Frame pointers are the rule for JIT code, and elsewhere a guess. */
	if (lack != STOP_BROKEN_CHAIN && !sample->sure_frames) {
		sample->sure_frames = sample->user_frames;
		sample->sure_flags = STACK_BY_TABLES | STOPPED(lack);
		if (!sample->may_guess)
			return end_walk(sample, STOPPED(lack));
	}
	/* Outside a chain, a zero is only a register that is used for something else. */
	if (walk->in_chain && !walk->fp)
		return end_walk(sample, STACK_REACHED_NULL);
	if ((walk->fp & 7) || (!walk->in_chain && walk->fp - walk->sp > MAX_FRAME_BYTES))
		return end_walk(sample, STOPPED(lack));
	walk->cfa = walk->fp + 16;
	if (!READ_USER(&walk->fp, 16, walk->fp))
		return end_walk(sample, STOPPED(lack));
	if (!walk->ip)
		return end_walk(sample, walk->in_chain && !walk->fp ? STACK_REACHED_NULL :
								      STOPPED(lack));
	walk->in_chain = walk->after_call = 1;
	return true;
}

static __always_inline bool leave_signal_frame(struct sample *sample, struct walk *walk)
{
	u64 saved[2];

	if (!READ_USER(saved, sizeof(saved), walk->sp + UCONTEXT_SP_AND_IP))
		return lose_the_way(sample, walk, STOP_UNREADABLE_STACK);
	walk->fp_at = walk->sp + UCONTEXT_FP;
	walk->cfa = saved[0];
	walk->ip = saved[1];
	walk->in_chain = walk->after_call = 0;
	return true;
}

static __always_inline bool find_cfa(struct sample *sample, struct walk *walk, u32 rule)
{
	u32 kind = KIND_OF(rule);
	s64 value = VALUE_OF(rule);

	if (kind == RULE_SP) {
		walk->cfa = walk->sp + value;
	} else if (kind == RULE_FP || kind == RULE_SWITCH) {
		walk->cfa = walk->fp + value;
	} else if (kind == RULE_PLT) {
		walk->cfa = walk->sp + 8 + 8 * at_most(value, walk->ip & 15);
	} else if (kind == RULE_FP_DEREF || kind == RULE_SP_DEREF) {
		if (!READ_USER(&walk->cfa, 8, (kind == RULE_FP_DEREF ? walk->fp : walk->sp) + value))
			return lose_the_way(sample, walk, STOP_UNREADABLE_STACK);
		walk->cfa += kind == RULE_FP_DEREF ? 0 : 8;
	} else if (kind == RULE_REGISTER && sample->user_frames == 1) {
		walk->cfa = walk->registers[REGISTER_PLACES >> 4 * (value & 15) & 15] + (value >> 4);
	} else {
		return end_walk(sample, kind == RULE_OUTERMOST ? STACK_REACHED_NULL :
								 STOPPED(STOP_UNSUPPORTED_RULE));
	}
	return true;
}

/* The frame pointer comes along where it lies next to the return
 * address, and is otherwise read only when a later frame needs it. */
static __always_inline bool leave_by_rule(struct sample *sample, struct walk *walk)
{
	u32 slot;
	bool was_read;

	if (!find_cfa(sample, walk, walk->rule))
		return false;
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
	/* That is how coroutine libraries end a stack. After a guess it may be any stray zero. */
	if (!walk->ip)
		return end_walk(sample, sample->sure_frames ? STOPPED(walk->guessed_for) :
							      STACK_REACHED_NULL);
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
	/* The agent takes one from every address but the leaf's. No call came before the address
	 * that a signal interrupted, nor before the one that its handler returns to. */
	kind = KIND_OF(walk->rule);
	add_frame(sample, walk->ip + (at_most(1, sample->user_frames) &
				      (at_most(walk->after_call, 0) | at_most(kind ^ RULE_SIGNAL, 0))));

	if (kind != RULE_SP || FP_OF(walk->rule) == FP_AT_FP)
		frame_pointer_of(walk);
	BARRIER();
	kind = KIND_OF(walk->rule);
	if (kind == RULE_NONE)
		return leave_by_frame_pointer(sample, walk);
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
	walk->at_clone = 0;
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
