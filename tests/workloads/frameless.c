/* Stacks of known shape, to be built with -O2 -fomit-frame-pointer. Runs until it is killed.
 * Usage: frameless SHAPE [ARGUMENT...] */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa))
/* After a call, keeps it from becoming a jump. */
#define RETURN_HERE asm volatile("")
#define FOREVER while (!never)

static volatile int never;

/* It has no frame, and leaves no frame pointer to follow. */
FUNCTION void leaf(long turns)
{
	while (turns--)
		asm volatile("mov $1, %%ebp" ::: "rbp");
}

static long turns_to_compare = 20;

FUNCTION int compare(const void *a, const void *b)
{
	leaf(turns_to_compare);
	return *(const int *)a - *(const int *)b;
}

FUNCTION void sort_numbers(void)
{
	static int numbers[4096];

	for (unsigned i = 0; i < 4096; i++)
		numbers[i] = i * 7919 % 4099;
	qsort(numbers, 4096, sizeof(int), compare);
	RETURN_HERE;
}

FUNCTION void descend(int levels)
{
	if (levels > 1)
		descend(levels - 1);
	else
		leaf(20000000);
	RETURN_HERE;
}

FUNCTION void on_signal(int number)
{
	leaf(1000000);
	RETURN_HERE;
}

/* The signal comes at the very first instruction, where a return address would belong to the
 * function before. */
void interrupted(void);
asm(".text; .type trapping, @function; trapping: .cfi_startproc; int3; .cfi_endproc\n"
    ".size trapping, 1\n"
    ".type interrupted, @function; interrupted: .cfi_startproc; ret; .cfi_endproc\n"
    ".size interrupted, 1");
void trapping(void);

FUNCTION void take_signal(void)
{
	trapping();
	RETURN_HERE;
}

FUNCTION void read_clock(void)
{
	struct timespec now;

	for (int i = 0; i < 1000; i++)
		clock_gettime(CLOCK_MONOTONIC, &now);
}

FUNCTION void read_zeroes(int fd)
{
	static char buffer[1 << 16];

	if (read(fd, buffer, sizeof(buffer)) < 0)
		exit(1);
}

/* Little but the way through the PLT. */
FUNCTION void call_library(void)
{
	static int (*volatile stub)(int);

	for (int i = 0; i < 1000; i++)
		asm volatile("call labs@PLT" ::: "rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10",
			     "r11", "memory");
	if (stub)
		stub(0);
}

/* With both, the compiler finds the frame through an expression. */
FUNCTION void realigned(int size, long a, long b, long c, long d, long e, long on_stack)
{
	char aligned[64] __attribute__((aligned(64))), sized[size];

	asm volatile("" ::"r"(aligned), "r"(sized) : "memory");
	leaf(on_stack);
	RETURN_HERE;
}

FUNCTION void *in_thread(void *turns)
{
	leaf((long)turns);
	return NULL;
}

FUNCTION void start_thread_and_wait(long turns)
{
	pthread_t thread;

	pthread_create(&thread, NULL, in_thread, (void *)turns);
	pthread_join(thread, NULL);
}

/* The libraries take turns at one address. Each has the function `run`. */
FUNCTION void use_plugin(const char *path, long turns)
{
	void *plugin = dlopen(path, RTLD_NOW);

	((void (*)(void (*)(long), long))dlsym(plugin, "run"))(leaf, turns);
	dlclose(plugin);
}

/* push %rbp; mov %rsp, %rbp; mov %rdi, %rax; mov %rsi, %rdi; call *%rax; pop %rbp; ret */
static const char generated[] = "\x55\x48\x89\xe5\x48\x89\xf8\x48\x89\xf7\xff\xd0\x5d\xc3";

FUNCTION void call_generated(void)
{
	static void (*code)(void (*)(long), long);

	if (!code) {
		code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC,
			    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		memcpy(code, generated, sizeof(generated));
	}
	code(leaf, 1000000);
	RETURN_HERE;
}

/* Each of these calls `leaf` from a frame that can't be unwound, or only by a guess. */
void undescribed_with_chain(long), unsupported(long), unreadable(long), unknown_caller(long);
#define IN_ASSEMBLY(name, body) \
	asm(".text; .type " #name ", @function; " #name ": " body "; .size " #name ", .-" #name)
#define AROUND_LEAF(rule) \
	".cfi_startproc; push $0x1234; " rule "; call leaf; pop %rax; ret; .cfi_endproc"
IN_ASSEMBLY(undescribed_with_chain, "push %rbp; mov %rsp, %rbp; sub %rdi, %rsp; add %rdi, %rsp;"
				    "call leaf; pop %rbp; ret");
IN_ASSEMBLY(unsupported, AROUND_LEAF(".cfi_escape 0x0f, 3, 0x30, 0x30, 0x1e"));
IN_ASSEMBLY(unreadable, AROUND_LEAF(".cfi_def_cfa_offset 400000"));
IN_ASSEMBLY(unknown_caller, AROUND_LEAF(""));
void undescribed(long);
IN_ASSEMBLY(undescribed, "push %rbp; mov $1, %ebp; sub %rdi, %rsp; add %rdi, %rsp; call leaf;"
			 "pop %rbp; ret");

FUNCTION void fork_and_wait(char **program)
{
	if (!fork()) {
		if (*program)
			execv(*program, program);
		leaf(2000000);
		_exit(0);
	}
	wait(NULL);
}

int main(int argc, char **argv)
{
	static char signal_stack[1 << 16];
	stack_t alternate = {.ss_sp = signal_stack, .ss_size = sizeof(signal_stack)};
	struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK};
	long argument = argc > 2 ? atol(argv[2]) : 0;
	int zeroes = open("/dev/zero", O_RDONLY);

#define SHAPE(name, call)           \
	if (!strcmp(argv[1], name)) \
		FOREVER call
	sigaltstack(&alternate, NULL);
	sigaction(SIGTRAP, &action, NULL);
	if (argument)
		turns_to_compare = argument;
	SHAPE("sort", sort_numbers());
	SHAPE("deep", descend(argument));
	SHAPE("signal", take_signal());
	SHAPE("clock", read_clock());
	SHAPE("kernel", read_zeroes(zeroes));
	SHAPE("plt", call_library());
	SHAPE("realigned", realigned(argc, 0, 0, 0, 0, 0, 1000000));
	SHAPE("threads", start_thread_and_wait(argument));
	SHAPE("plugins", (use_plugin(argv[3], argument), use_plugin(argv[4], argument)));
	SHAPE("generated", call_generated());
	SHAPE("chained", undescribed_with_chain(1000000));
	SHAPE("undescribed", undescribed(1000000));
	SHAPE("unsupported", unsupported(1000000));
	SHAPE("unreadable", unreadable(1000000));
	SHAPE("unknown", unknown_caller(1000000));
	SHAPE("forks", fork_and_wait(argv + 2));
	if (!strcmp(argv[1], "once"))
		leaf(argument);
	return 0;
}
