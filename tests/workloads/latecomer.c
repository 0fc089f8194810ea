/* Stacks that try what is kept for late unwinding. To be built with -O2 -fomit-frame-pointer.
 * Usage: latecomer SHAPE. Runs until it is killed. */
#include <string.h>
#include <time.h>

#define FUNCTION __attribute__((noipa))
#define USE(buffer) asm volatile("" ::"r"(buffer) : "memory")

static volatile int never;

FUNCTION void leaf(void)
{
	for (int i = 0; i < 1000000; i++)
		asm volatile("mov $1, %%ebp" ::: "rbp");
}

FUNCTION void hold_secret(void)
{
	char secret[512];

	for (int at = 0; at < 512; at += 16)
		memcpy(secret + at, "hunter2:hunter2:", 16);
	USE(secret);
	leaf();
	USE(secret);
}

/* Most of its pages are never touched. */
#define WIDE(name, bytes, callee)   \
	FUNCTION void name(void)    \
	{                           \
		char buffer[bytes]; \
		USE(buffer);        \
		callee();           \
		USE(buffer);        \
	}
WIDE(wide, 200 << 10, leaf)
WIDE(wider, 400 << 10, leaf)
/* The return address between the two is far from both ends of the stack. */
WIDE(too_wide, 400 << 10, wider)

/* No two of its stacks have the same bytes. With a pointer, they don't have the same addresses. */
FUNCTION void count(int with_pointer)
{
	for (long turn = 0; !never; turn++) {
		long counter = with_pointer ? (long)&never + turn : turn;

		USE(&counter);
		if (with_pointer)
			leaf();
		else
			nanosleep(&(struct timespec){0, 2000000}, NULL);
	}
}

int main(int argc, char **argv)
{
#define SHAPE(name, call)           \
	if (!strcmp(argv[1], name)) \
		while (!never)      \
		call
	SHAPE("secret", hold_secret());
	SHAPE("wide", wide());
	SHAPE("wider", wider());
	SHAPE("too_wide", too_wide());
	SHAPE("napping", count(0));
	SHAPE("varied", count(1));
	return 0;
}
