/* Running a frame's next instructions on a copy of its registers, to see how it will leave.
 *
 * HotSpot describes a frame only where it can stop a thread. Elsewhere the frame may be half built,
 * half gone, or have registers pushed on top, and its adapters and the interpreter's entries move
 * the return address about. Only what moves the stack pointer, or an address, is followed. Any
 * path will do, since all must agree. */
#pragma once
#include "runtimes/hotspot_walk.h"
#include "unwind/saved_registers.h"

#define MOST_STEPS 72
/* No frame is larger, and a stack pointer moves no further in one step. */
#define MOST_FRAME_BYTES (1 << 20)
#define MOST_ARGUMENT_BYTES 2080

enum { RAX, RCX, RDX, RBX, RSP, RBP, R11 = 11, R13 = 13 };
/* A nibble with DWARF's number for each of those. */
#define DWARF_NUMBERS 0xfedcba9854673120ULL
#define REGISTER(java, number) (java)->ahead.registers[index_below(number, 16)]

#define DIRECT 3
#define REX_WIDE 8
#define PUSH_FP 0x55
#define RETURN 0xc3
#define CALL_NEAR 0xe8
#define JUMP_NEAR 0xe9
/* The first three bytes of mov %rsp, %rbp, and of mov %rbp, n(%rsp) in its two sizes. */
#define SETS_FP(code) ((code) == 0xec8b48)
#define SAVES_FP(code) ((code) == 0x6c8948 || (code) == 0xac8948)

/* How the reading ends. All but the first have set the caller. */
enum { SAW_NOTHING, SAW_ENTRY, SAW_EXIT };

static __always_inline u64 word_at(struct walk *walk, struct hotspot_walk *java, u64 at)
{
	return at == java->ahead.pushed_at ? java->ahead.pushed : stack_word(walk, at);
}

/* These end the reading, and so are false. */
static __always_inline bool found(struct hotspot_walk *java, u32 outcome, u64 ip, u64 sp)
{
	java->ahead.outcome = outcome;
	java->caller = (struct hotspot_caller){ip, sp, java->ahead.registers[RBP]};
	return false;
}

static __always_inline bool found_on_top(struct walk *walk, struct hotspot_walk *java, u32 outcome)
{
	u64 sp = java->ahead.registers[RSP];

	return found(java, outcome, word_at(walk, java, sp), sp + 8);
}

static __always_inline bool store(struct hotspot_walk *java, u64 at, u64 value)
{
	java->ahead.pushed_at = at;
	java->ahead.pushed = value;
	return true;
}

static __always_inline bool push(struct hotspot_walk *java, u64 value)
{
	return store(java, java->ahead.registers[RSP] -= 8, value);
}

static __always_inline bool pop(struct walk *walk, struct hotspot_walk *java, u64 number)
{
	REGISTER(java, number) = word_at(walk, java, java->ahead.registers[RSP]);
	java->ahead.registers[RSP] += 8;
	java->ahead.has_popped_rdx = number == RDX;
	return number != RBP || !java->ahead.frame_bytes || found_on_top(walk, java, SAW_EXIT);
}

/* A caller's registers are not known. It has only aligned the stack for its call, if it now restores
 * the stack pointer from one of them. */
static __always_inline bool move(struct walk *walk, struct hotspot_walk *java, u64 to, u64 value)
{
	u64 sp = java->ahead.registers[RSP];

	java->ahead.has_loaded_sp |= to == RSP;
	if (to == RSP && value - sp + MOST_FRAME_BYTES > 2 * MOST_FRAME_BYTES) {
		bool was_padded = is_generated(java, stack_word(walk, sp + 8)) && !java->ahead.frame_bytes;

		value = sp + 8 * was_padded;
	}
	REGISTER(java, to) = value;
	return true;
}

static __always_inline void note_jump(struct walk *walk, struct hotspot_walk *java, u64 target)
{
	if (!java->record.jump_from) {
		java->record.jump_from = walk->ahead.ip;
		java->record.jump_to = target;
	}
}

/* What follows a call that never returns is other code, which may have no frame. */
static __always_inline bool jump_out(struct walk *walk, struct hotspot_walk *java)
{
	if (java->ahead.is_interpreter ? !java->ahead.has_loaded_sp || java->ahead.has_called :
					 java->ahead.frame_bytes && java->ahead.has_called)
		return false;
	return found_on_top(walk, java, SAW_EXIT);
}

static __always_inline bool jump(struct walk *walk, struct hotspot_walk *java, u64 target)
{
	bool is_back = target < walk->ahead.ip;

	if (target - java->ahead.start >= java->ahead.bytes)
		return jump_out(walk, java);
	note_jump(walk, java, target);
	walk->ahead.ip = target;
	/* A slow path has put all back by the time it rejoins its method. */
	return !is_back || !java->ahead.frame_bytes;
}

static __always_inline bool branch(struct walk *walk, struct hotspot_walk *java, u64 target)
{
	if (target - java->ahead.start >= java->ahead.bytes)
		return true;
	if (target <= java->pc) /* A loop, which the thread is more likely to stay in. */
		note_jump(walk, java, target);
	else if (java->ahead.takes_branches && target > walk->ahead.ip)
		walk->ahead.ip = target;
	return true;
}

/* Each kind of code has its own register for this. */
static __always_inline bool jump_to_register(struct walk *walk, struct hotspot_walk *java, u64 number)
{
	u64 *registers = java->ahead.registers;

	if (java->ahead.frame_bytes) /* A switch. */
		return false;
	if (java->ahead.is_interpreter) /* A return. */
		return found(java, SAW_EXIT, REGISTER(java, number == RBX ? RDX : number), registers[RSP]);
	found_on_top(walk, java, SAW_EXIT);
	/* To an exception's handler, which is given the address that threw. */
	if (is_generated(java, registers[RDX]) &&
	    (java->ahead.has_popped_rdx || !is_generated(java, java->caller.ip)))
		return found(java, SAW_EXIT, registers[RDX], registers[RSP]);
	/* From an adapter to the interpreter. */
	if (number == RCX && registers[R13] - registers[RSP] <= MOST_ARGUMENT_BYTES)
		java->caller.sp = registers[R13];
	return false;
}

/* The server compiler may make room for the whole frame first, and save rbp in it after. */
static __always_inline bool subtract_from_sp(struct walk *walk, struct hotspot_walk *java, u64 bytes,
					     u32 next)
{
	if (bytes + 8 == java->ahead.frame_bytes && SAVES_FP(next) && !java->ahead.has_called)
		return found_on_top(walk, java, SAW_ENTRY);
	java->ahead.registers[RSP] -= bytes;
	return true;
}

static __always_inline bool store_on_stack(struct walk *walk, struct hotspot_walk *java,
					   struct instruction *it)
{
	u64 at = java->ahead.registers[RSP] + it->displacement;

	if (it->reg == RBP && it->displacement + 16 == java->ahead.frame_bytes && !java->ahead.has_called)
		return found(java, SAW_ENTRY, stack_word(walk, at + 8), at + 16);
	return it->displacement || store(java, at, REGISTER(java, it->reg));
}

static __always_inline bool call(struct hotspot_walk *java)
{
	java->ahead.registers[RAX] = java->ahead.registers[RDX] = 0;
	return java->ahead.has_called = true;
}

static __always_inline bool follow_with_operands(struct walk *walk, struct hotspot_walk *java,
						 struct instruction *it, u32 next)
{
	bool is_direct = it->mode == DIRECT, is_on_stack = !is_direct && it->rm == RSP && !it->is_indexed;
	u64 operation = it->reg & 7, sp = java->ahead.registers[RSP];

	if (it->opcode == 0xff) {
		if (operation == 4 && is_direct)
			return jump_to_register(walk, java, it->rm);
		if (operation == 4)
			return !it->is_indexed && jump_out(walk, java);
		return operation == 2 ? call(java) : operation != 6 || push(java, 0);
	}
	if (!(it->rex & REX_WIDE))
		return true;
	switch (it->opcode) {
	case 0x81:
	case 0x83: /* add, and, sub and others, with a number */
		if (!is_direct || it->rm != RSP)
			return true;
		if (operation == 5)
			return subtract_from_sp(walk, java, it->immediate, next);
		java->ahead.registers[RSP] = operation == 0 ? sp + it->immediate :
					     operation == 4 ? sp & it->immediate : sp;
		return true;
	case 0x89: /* mov, from a register */
		if (is_direct)
			return move(walk, java, it->rm, REGISTER(java, it->reg));
		return !is_on_stack || store_on_stack(walk, java, it);
	case 0x8b: /* mov, to a register */
		if (is_direct)
			return move(walk, java, it->reg, REGISTER(java, it->rm));
		/* A leaf may have yet to save what it restores, and still has that in its register. */
		if (is_on_stack && (walk->after_call || !it->displacement))
			return move(walk, java, it->reg, word_at(walk, java, sp + it->displacement));
		return it->reg != RSP;
	case 0x8d: /* lea */
		if (it->reg == RSP && !is_on_stack && java->ahead.is_interpreter)
			return false;
		return move(walk, java, it->reg,
			    it->is_indexed ? 0 : REGISTER(java, it->rm) + it->displacement);
	}
	return true;
}

static __always_inline bool follow_one(struct walk *walk, struct hotspot_walk *java, struct instruction *it)
{
	u32 next = *(u32 *)(it->bytes + index_below(it->length - 1, 8) + 1) & 0xffffff;
	u64 opcode = it->opcode, number = (opcode & 7) | (it->rex & 1) << 3;

	if (opcode >> 3 == 0x50 >> 3) {
		if (number == RBP && (java->ahead.frame_bytes || SETS_FP(next)))
			return !java->ahead.has_called && found_on_top(walk, java, SAW_ENTRY);
		return push(java, REGISTER(java, number));
	}
	if (opcode >> 3 == 0x58 >> 3)
		return pop(walk, java, number);
	if (opcode >> 4 == 0x7 || opcode >> 4 == 0x18)
		return branch(walk, java, walk->ahead.ip + it->immediate);
	switch (opcode) {
	case 0x68:
	case 0x6a:
	case 0x9c:
		return push(java, 0);
	case 0x8f:
	case 0x9d: /* pop, to memory or the flags */
		java->ahead.registers[RSP] += 8;
		return true;
	case RETURN: /* The interpreter has it only in subroutines, which run in their method's frame. */
		return !java->ahead.is_interpreter && found_on_top(walk, java, SAW_EXIT);
	case 0xc9: /* leave */
		java->ahead.registers[RSP] = java->ahead.registers[RBP];
		return !java->ahead.is_interpreter && pop(walk, java, RBP);
	case CALL_NEAR:
		return call(java);
	case JUMP_NEAR:
	case 0xeb:
		return jump(walk, java, walk->ahead.ip + it->immediate);
	case 0xcc:
	case 0xf4:
	case 0x10b: /* int3, hlt, ud2 */
		return false;
	}
	return follow_with_operands(walk, java, it, next);
}

/* Says whether the reading goes on. */
static __always_inline int follow(struct sample *sample, struct hotspot_walk *java)
{
	if (java->ahead.registers[RSP] > java->ahead.highest_sp)
		java->ahead.highest_sp = java->ahead.registers[RSP];
	sample->walk.ahead.ip += sample->walk.ahead.instruction.length;
	return follow_one(&sample->walk, java, &sample->walk.ahead.instruction);
}

/* One that the thread had where the tick, or a signal, interrupted it. */
static __always_inline u64 leaf_register(struct sample *sample, u64 number)
{
	u64 dwarf = NIBBLE(DWARF_NUMBERS, number);

	if (sample->user_frames)
		return interrupted_register(&sample->walk, dwarf);
	return sample->walk.registers[index_below(NIBBLE(REGISTER_PLACES, dwarf), 16)];
}

static __always_inline int copy_registers(struct sample *sample, struct hotspot_walk *java)
{
#pragma nounroll
	for (u32 i = 0; i < 16; i++) {
		java->ahead.registers[i] = sample->walk.after_call ? 0 : leaf_register(sample, i);
		BARRIER();
	}
	java->ahead.registers[RSP] = java->ahead.highest_sp = sample->walk.sp;
	java->ahead.registers[RBP] = frame_pointer_of(&sample->walk);
	return 0;
}

/* The one place in a prologue that what lies ahead does not tell from the method's body. */
static __always_inline bool has_just_pushed_fp(struct hotspot_walk *java)
{
	u64 code = user_u64(java->pc - 1), next = code >> 8 & 0xffffff;
	u64 subtracted = next == 0xec8348 ? (u8)(code >> 32) : next == 0xec8148 ? code >> 32 : -1;

	/* Under -XX:+PreserveFramePointer, rbp is set between the two. */
	if (subtracted + 16 == java->ahead.frame_bytes && (u8)code != PUSH_FP)
		code = user_u64(java->pc - 4);
	return (u8)code == PUSH_FP &&
	       (SETS_FP(code >> 8 & 0xffffff) || subtracted + 16 == java->ahead.frame_bytes);
}

static __always_inline void aim(struct hotspot_walk *java, u64 start, u64 bytes, u64 frame_bytes)
{
	java->ahead.start = start;
	java->ahead.bytes = bytes;
	java->ahead.frame_bytes = frame_bytes;
	java->ahead.is_interpreter = start == java->vm.interpreter_start;
	java->ahead.takes_branches = false;
}

/* Returns the outcome. The caller has called `aim`. */
static __always_inline int read_ahead(struct sample *sample, struct hotspot_walk *java)
{
	CALL(hotspot_copy_registers);
	java->ahead.outcome = java->ahead.pushed_at = 0;
	java->ahead.has_loaded_sp = java->ahead.has_popped_rdx = 0;
	java->ahead.has_called = sample->walk.after_call;
	if (!sample->walk.after_call && has_just_pushed_fp(java)) {
		take_frame_below(&sample->walk, java, sample->walk.sp + 16);
		return SAW_ENTRY;
	}
	sample->walk.ahead.ip = java->pc;
	for (u32 i = 0; i < MOST_STEPS && CALL(decode_instruction) && CALL(hotspot_follow); i++)
		BARRIER();
	if (java->ahead.outcome == SAW_EXIT)
		note_jump(&sample->walk, java, 0);
	return java->ahead.outcome;
}
