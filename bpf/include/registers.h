/* The registers as a perf event hands them over. Their layout is part of the kernel's ABI. */
#pragma once

#if defined(FLEETPROF_X86_64)

struct registers {
	u64 r15, r14, r13, r12, fp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
	/* Negative outside a system call. */
	s64 system_call;
	u64 ip, cs, flags, sp, ss;
};

#define GENERAL_REGISTERS 15
#define ADDRESS_BITS 47
#define IN_USER_MODE(regs) (((regs).cs & 3) == 3)
#define IS_32_BIT(regs) (((regs).cs & 0xffff) == 0x23)
#define CODE_ADDRESS(word) (word)
/* Whether compilers keep the frame pointer's register for that, so that a zero ends a chain. */
#define FP_IS_RESERVED 0

#elif defined(FLEETPROF_AARCH64)

struct registers {
	u64 x0_to_x28[29];
	u64 fp, lr, sp, ip, pstate;
};

#define GENERAL_REGISTERS 29
#define ADDRESS_BITS 52
#define IN_USER_MODE(regs) (((regs).pstate & 0xf) == 0)
#define IS_32_BIT(regs) ((regs).pstate & 0x10)
/* Return addresses may carry a pointer-authentication code in their top bits. */
#define CODE_ADDRESS(word) ((word) & 0xffffffffffffULL)
#define FP_IS_RESERVED 1

#endif
