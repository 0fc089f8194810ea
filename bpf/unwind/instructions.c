/* Reading ahead in x86-64 code that has no rows. From the frame's address on, instructions are
 * followed for what they do to the stack, until one shows where the return address is: a return, a
 * prologue, an epilogue, or a call. Any path will do, since all must agree on that. */
#include "unwind/walk.h"

#if defined(HAVE_BTF) && defined(FLEETPROF_X86_64)

#include "unwind/saved_registers.h"

#define MAX_PREFIXES 5
/* Stands for a stack pointer that has been computed. What is pushed after that is still known. */
#define UNKNOWN_SP (1ULL << 62)
#define IS_KNOWN(sp) ((sp) < UNKNOWN_SP / 2)

#define SP 4
#define FP 5
#define DIRECT 3
#define REX_WIDE 8
/* A nibble with DWARF's number for each register. */
#define DWARF_NUMBERS 0xfedcba9854673120ULL
/* Their first three bytes: mov %rsp, %rbp, in its two forms, and add $number, %rbp. */
#define SETS_FP(code) ((code) == 0xe58948 || (code) == 0xec8b48)
#define ADDS_TO_FP(code) (((code) | 0x200) == 0xc58348)

/* movabs $number, %r12 */
#define LOADS_R12 0xbc49
#define LOADS_R12_BYTES 10

/* Sets of bytes, as four words of bits. */
#define PREFIXES 0x4040404000000000ULL, 0x000000f000000000ULL, 0, 0x000d000000000000ULL
#define WITH_MODRM 0x0f0f0f0f0f0f0f0fULL, 0x00000a0800000000ULL, 0xffffULL, 0xc0c00000ff0f00c3ULL
#define WITH_BYTE 0x1010101010101010ULL, 0xffff0c0000000000ULL, 0x00ff010000000009ULL, 0x08ff00002043ULL
#define WITH_LONG 0x2020202020202020ULL, 0x0000030000000000ULL, 0xff00020000000002ULL, 0x030000000080ULL
/* The same, after 0x0f. */
#define WITHOUT_MODRM_0F 0x00ff000000004be0ULL, 0x0080000000000000ULL, 0x07070000ffffULL, 0xff00ULL
#define WITH_BYTE_0F 0, 0x000f000000000000ULL, 0x0400101000000000ULL, 0x74ULL

/* Without a branch, as is all of the decoding that can be: the verifier follows each. */
static __always_inline u64 is_in(u64 byte, u64 first, u64 second, u64 third, u64 fourth)
{
	u64 odd = -(byte >> 6 & 1), high = -(byte >> 7 & 1);

	OPAQUE(odd);
	OPAQUE(high);
	first ^= (first ^ second) & odd;
	third ^= (third ^ fourth) & odd;
	return (first ^ ((first ^ third) & high)) >> (byte & 63) & 1;
}

static __always_inline u64 is(u64 a, u64 b)
{
	return at_most(a ^ b, 0);
}

static __always_inline u64 peek(struct instruction *it)
{
	return (u8)it->bytes[index_below(it->length, INSTRUCTION_BYTES)];
}

static __always_inline u64 take(struct instruction *it)
{
	return (u8)it->bytes[index_below(it->length++, INSTRUCTION_BYTES)];
}

/* Right for numbers of one and of four bytes, which are all that matter. */
static __always_inline s64 take_number(struct instruction *it, u64 bytes)
{
	u64 start = it->length, number = 0;

#pragma unroll
	for (u32 i = 0; i < 4; i++)
		number |= take(it) << 8 * i;
	it->length = start + bytes;
	return bytes == 1 ? (s8)number : bytes ? (s32)number : 0;
}

/* Returns whether it has a prefix that makes its operands 16 bits wide. */
static __always_inline u64 take_opcode(struct instruction *it)
{
	u64 is_narrow = 0, byte, map = 0;

	it->length = 0;
#pragma unroll
	for (u32 i = 0; i < MAX_PREFIXES; i++) {
		is_narrow |= is(peek(it), 0x66);
		it->length += is_in(peek(it), PREFIXES);
	}
	it->rex = peek(it) * is(peek(it) >> 4, 4);
	it->length += it->rex >> 6;
	byte = take(it);
	if (byte == 0x0f) {
		map = 1 + is(peek(it), 0x38) + 2 * is(peek(it), 0x3a);
		it->length += map >> 1;
	} else if (byte == 0xc5) {
		map = 1;
		it->length++;
	} else if (byte == 0xc4 || byte == 0x62) {
		map = peek(it) & 7;
		it->length += 2 + is(byte, 0x62);
	}
	it->opcode = map ? map << 8 | take(it) : byte;
	return is_narrow;
}

static __always_inline void take_operands(struct instruction *it)
{
	u64 modrm = take(it), mode = modrm >> 6, rm = modrm & 7;
	u64 has_sib = is(rm, SP) & at_most(mode, 2), sib = peek(it);

	it->length += has_sib;
	rm ^= (rm ^ (sib & 7)) & -has_sib;
	it->is_indexed = has_sib & ~is((sib >> 3 & 7) | (it->rex & 2) << 2, SP);
	it->mode = mode;
	it->reg = (modrm >> 3 & 7) | (it->rex & 4) << 1;
	it->rm = rm | (it->rex & 1) << 3;
	it->displacement = take_number(it, is(mode, 1) + 4 * (is(mode, 2) | (is(mode, 0) & is(rm, FP))));
}

static __always_inline u64 immediate_bytes(struct instruction *it, u64 is_narrow)
{
	u64 opcode = it->opcode, is_test = is(opcode | 1, 0xf7) & at_most(it->reg & 7, 1);
	u64 is_wide = it->rex / REX_WIDE & 1;

	if (opcode >> 8 == 1)
		return is_in(opcode, WITH_BYTE_0F) + 4 * is(opcode >> 4, 0x18);
	if (opcode >> 8)
		return is(opcode >> 8, 3);
	return (is_in(opcode, WITH_BYTE) | (is_test & ~opcode)) +
	       (is_in(opcode, WITH_LONG) | (is_test & opcode)) * (4 - 2 * (is_narrow & ~is_wide)) +
	       4 * (is(opcode >> 3, 0xb8 >> 3) & is_wide) + 8 * is(opcode >> 2, 0xa0 >> 2);
}

/* Says whether the code could be read. */
int decode_instruction(void)
{
	struct sample *sample = sample_in_progress();
	struct instruction *it;
	u64 is_narrow;

	if (!sample)
		return false;
	it = &sample->walk.ahead.instruction;
	if (!READ_USER(it->bytes, sizeof(it->bytes), sample->walk.ahead.ip))
		return false;
	is_narrow = take_opcode(it);
	BARRIER();
	it->mode = it->reg = it->rm = 0;
	if (it->opcode >> 8 ? ~(is(it->opcode >> 8, 1) & is_in(it->opcode, WITHOUT_MODRM_0F)) & 1 :
			      is_in(it->opcode, WITH_MODRM))
		take_operands(it);
	BARRIER();
	it->immediate = take_number(it, immediate_bytes(it, is_narrow));
	return true;
}

static __always_inline u32 next_code(struct instruction *it)
{
	return *(u32 *)(it->bytes + index_below(it->length - 1, 8) + 1) & 0xffffff;
}

/* Each of these ends the reading, and so is false. */
static __always_inline bool found_frame(struct look_ahead *ahead)
{
	ahead->way = (struct way_out){WAY_BY_FRAME, ahead->fp + 8, 0, ahead->fp};
	return false;
}

static __always_inline bool found_return_at(struct walk *walk, u64 at, u32 kind)
{
	struct look_ahead *ahead = &walk->ahead;

	if (at == ahead->pushed_at)
		ahead->way.address = ahead->pushed;
	else if (IS_KNOWN(at) && at >= walk->sp)
		ahead->way.return_at = at;
	if (ahead->way.address | ahead->way.return_at)
		ahead->way.kind = kind;
	return false;
}

/* What follows a call that never returns is the next function's prologue. */
static __always_inline bool found_prologue(struct walk *walk, u64 return_at)
{
	return !walk->ahead.has_called && found_return_at(walk, return_at, WAY_WITHOUT_FRAME);
}

/* It may be the return address, so it is worth reading on until that shows. */
static __always_inline bool push(struct look_ahead *ahead, u64 value)
{
	ahead->most_steps = MANY_STEPS;
	ahead->pushed_at = ahead->sp -= 8;
	ahead->pushed = value;
	return true;
}

/* Generated code holds the return address in a register while it moves arguments. */
static __always_inline bool push_register(struct walk *walk, u64 number)
{
	struct look_ahead *ahead = &walk->ahead;

	if (number == FP && (ahead->is_chained || SETS_FP(next_code(&ahead->instruction))))
		return found_prologue(walk, ahead->sp);
	if (ahead->has_popped >> number & 1)
		return push(ahead, ahead->popped[index_below(number, 16)]);
	return push(ahead, ahead->has_called ? 0 : interrupted_register(walk, NIBBLE(DWARF_NUMBERS, number)));
}

static __always_inline bool pop_register(struct walk *walk, u64 number)
{
	struct look_ahead *ahead = &walk->ahead;
	u64 at = ahead->sp;

	ahead->sp += 8;
	if (number != FP) {
		ahead->has_popped |= 1 << number;
		ahead->popped[index_below(number, 16)] = at == ahead->pushed_at ? ahead->pushed : user_u64(at);
	} else if (at == ahead->fp || !IS_KNOWN(at)) {
		return at == ahead->fp && found_frame(ahead);
	} else if (at >= walk->sp) {
		ahead->way.fp_at = at;
	}
	return true;
}

/* For an instruction that sets the register `to` to the register `from`, plus a number. */
static __always_inline bool move(struct look_ahead *ahead, u64 to, u64 from, s64 added)
{
	if (to == SP && from == FP && !added)
		return found_frame(ahead);
	if (to == SP)
		ahead->sp = from == SP ? ahead->sp + added : UNKNOWN_SP;
	if (to != FP || (from != SP && from != FP))
		return true;
	ahead->fp = (from == SP ? ahead->sp : ahead->fp) + added;
	return !ahead->is_chained || ahead->has_called || ADDS_TO_FP(next_code(&ahead->instruction)) ||
	       found_frame(ahead);
}

static __always_inline bool take_other_branch(struct look_ahead *ahead)
{
	ahead->ip = ahead->other_ip;
	ahead->sp = ahead->other_sp;
	ahead->has_called = ahead->other_has_called;
	ahead->other_ip = 0;
	return ahead->ip;
}

/* V8's baseline code has its frame set up by a call, to which it hands its bytecode in r12. */
static __always_inline bool call(struct walk *walk)
{
	struct look_ahead *ahead = &walk->ahead;

	if (ahead->sp == walk->sp && ahead->ip - walk->ip <= 2 * LOADS_R12_BYTES && !ahead->has_called &&
	    (u16)user_u64(ahead->ip - ahead->instruction.length - LOADS_R12_BYTES) == LOADS_R12)
		return found_return_at(walk, ahead->sp, WAY_PERHAPS_WITHOUT_FRAME);
	ahead->has_called = 1;
	return ahead->passes_calls || found_frame(ahead);
}

static __always_inline bool jump_to_register(struct walk *walk, u64 number)
{
	struct look_ahead *ahead = &walk->ahead;

	if (ahead->has_called)
		return false;
	if (ahead->has_popped >> number & 1)
		push(ahead, ahead->popped[index_below(number, 16)]);
	return found_return_at(walk, ahead->sp, WAY_PERHAPS_WITHOUT_FRAME);
}

static __always_inline bool follow_with_operands(struct walk *walk, struct instruction *it)
{
	struct look_ahead *ahead = &walk->ahead;
	u64 operation = it->reg & 7, none = 16;
	bool is_direct = it->mode == DIRECT, is_on_stack = !is_direct && it->rm == SP;

	if (it->opcode == 0xff) {
		if (operation == 2)
			return call(walk);
		/* A jump through a table stays in its function, and so tells nothing. */
		if (operation == 4)
			return !it->is_indexed && jump_to_register(walk, is_direct ? it->rm : none);
		return operation != 6 ||
		       push(ahead, is_on_stack ? user_u64(ahead->sp + it->displacement) : 0);
	}
	if (!(it->rex & REX_WIDE))
		return true;
	switch (it->opcode) {
	case 0x81:
	case 0x83: /* add, sub, cmp and others, with a number */
		if (!is_direct || operation == 7)
			return true;
		return move(ahead, it->rm, operation == 0 || operation == 5 ? it->rm : none,
			    operation ? -it->immediate : it->immediate);
	case 0x89: /* mov, from a register */
		if (is_direct)
			return move(ahead, it->rm, it->reg, 0);
		if (is_on_stack && it->reg == FP && ahead->is_chained && SETS_FP(next_code(it)))
			return found_prologue(walk, ahead->sp + it->displacement + 8);
		if (is_on_stack && it->is_indexed && !it->displacement && ahead->sp == walk->sp)
			ahead->way.kind = WAY_MOVING;
		return ahead->way.kind == WAY_UNKNOWN;
	case 0x8b: /* mov, to a register. V8 leaves a frame with mov (%rbp), %rbp. */
		if (it->reg == FP && it->rm == FP && it->mode == 1 && !it->displacement)
			return found_frame(ahead);
		return move(ahead, it->reg, is_direct ? it->rm : none, 0);
	case 0x8d: /* lea */
		return move(ahead, it->reg, it->is_indexed ? none : it->rm, it->displacement);
	case 0x01:
	case 0x21:
	case 0x29: /* add, and, sub */
		return !is_direct || move(ahead, it->rm, none, 0);
	case 0x03:
	case 0x23:
	case 0x2b:
		return move(ahead, it->reg, none, 0);
	}
	return true;
}

/* Says whether this path goes on. */
int follow_instruction(void)
{
	struct sample *sample = sample_in_progress();
	struct look_ahead *ahead;
	struct instruction *it;
	u64 opcode, target;

	if (!sample)
		return false;
	ahead = &sample->walk.ahead;
	it = &ahead->instruction;
	opcode = it->opcode;
	ahead->ip += it->length;
	target = ahead->ip + it->immediate;
	if (opcode >> 3 == 0x50 >> 3)
		return push_register(&sample->walk, (opcode & 7) | (it->rex & 1) << 3);
	if (opcode >> 3 == 0x58 >> 3)
		return pop_register(&sample->walk, (opcode & 7) | (it->rex & 1) << 3);
	if (opcode >> 4 == 0x7 || opcode >> 4 == 0x18) { /* A branch. */
		if (target > ahead->ip && target > ahead->other_ip) {
			ahead->other_ip = target;
			ahead->other_sp = ahead->sp;
			ahead->other_has_called = ahead->has_called;
		}
		return true;
	}
	switch (opcode) {
	case 0x68:
	case 0x6a:
	case 0x9c:
		return push(ahead, 0);
	case 0x8f:
	case 0x9d: /* pop, to memory or the flags */
		ahead->sp += 8;
		return true;
	case 0xc2:
	case 0xc3: /* ret */
		return found_return_at(&sample->walk, ahead->sp, WAY_WITHOUT_FRAME);
	case 0xc9: /* leave */
		return found_frame(ahead);
	case 0xe8:
		return call(&sample->walk);
	case 0xe9:
	case 0xeb: /* jmp, which may close a loop */
		if (target < ahead->ip && ahead->other_ip >= ahead->ip)
			return take_other_branch(ahead);
		ahead->ip = target;
		return true;
	case 0xcc:
	case 0xf4:
	case 0x10b: /* int3, hlt, ud2 */
		return false;
	}
	return follow_with_operands(&sample->walk, it);
}

/* Sets the `way` out of the walk's frame. The caller sets `is_chained`, `passes_calls` and
 * `most_steps`. */
int read_ahead(void)
{
	struct sample *sample = sample_in_progress();
	struct look_ahead *ahead;

	if (!sample)
		return 0;
	ahead = &sample->walk.ahead;
	ahead->ip = sample->walk.ip;
	ahead->sp = sample->walk.sp;
	ahead->fp = sample->walk.fp;
	ahead->has_called = calls_from_interrupt(sample);
	ahead->other_ip = ahead->pushed_at = ahead->has_popped = 0;
	ahead->way = (struct way_out){WAY_UNKNOWN};
	for (u32 i = 0; i < MANY_STEPS && ahead->most_steps && ahead->steps_left; i++) {
		ahead->most_steps--;
		ahead->steps_left--;
		if (!(CALL(decode_instruction) && CALL(follow_instruction)) &&
		    (ahead->way.kind != WAY_UNKNOWN || !take_other_branch(ahead)))
			break;
		BARRIER();
	}
	return 0;
}

#endif
