/* Reading ahead in code that has no rows, to see how it will leave its frame. */
#pragma once

#define INSTRUCTION_BYTES 16
#define MANY_STEPS 128
/* Enough to get from anywhere in a prologue or an epilogue to its end. */
#define FEW_STEPS 16

struct instruction {
	/* Its map in the high byte: zero for those of one byte, one for those after 0x0f, and so on. */
	u32 opcode;
	u32 length;
	u32 rex;
	/* The fields of its ModRM byte, with the bits that REX adds. */
	u32 mode;
	u32 reg;
	/* Or the base register that a SIB byte gives. */
	u32 rm;
	u64 is_indexed;
	/* With their signs extended. */
	u64 displacement;
	u64 immediate;
	char bytes[INSTRUCTION_BYTES];
};

#define WAY_UNKNOWN 0
/* The function has set up its frame, and the return address lies above the saved frame pointer. */
#define WAY_BY_FRAME 1
/* It has none just now, and the frame pointer is its caller's or of no use. */
#define WAY_WITHOUT_FRAME 2
/* The same, if what was found is an address of code. */
#define WAY_PERHAPS_WITHOUT_FRAME 3
/* The top of the stack is being copied, as when V8 makes room for missing arguments. */
#define WAY_MOVING 4

struct way_out {
	u64 kind;
	/* Where the return address is. Zero if it is in a register: then it is `address`. */
	u64 return_at;
	u64 address;
	/* Where the caller's frame pointer is. Zero if it is unchanged. */
	u64 fp_at;
};

/* The thread as it will be a few instructions on. */
struct look_ahead {
	u64 ip;
	u64 sp;
	u64 fp;
	/* The farthest branch that was not taken, and how things stood there. */
	u64 other_ip;
	u64 other_sp;
	u32 other_has_called;
	u32 most_steps;
	u64 pushed_at;
	u64 pushed;
	/* A bit for each of `popped` that is set. */
	u64 has_popped;
	u64 popped[16];
	/* Whether the code is known to set up a frame before any call, and whether to look past one. */
	u32 is_chained;
	u32 passes_calls;
	u32 has_called;
	/* For the whole walk. */
	u32 steps_left;
	struct instruction instruction;
	struct way_out way;
};

/* What only the leaf's code can tell, and so is kept for a late walk. */
struct leaf_code {
	u64 is_at_clone;
	/* Its next bytes, which show whether other generated code has taken its place. */
	u64 bytes;
	struct way_out way;
};
