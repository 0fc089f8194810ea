/* Stacks that begin somewhere other than `main`, or only seem to. Runs until it is killed.
 * Usage: entries SHAPE [ARGUMENT...] */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa))
/* After a call, keeps it from becoming a jump. */
#define RETURN_HERE asm volatile("")
#define FOREVER while (!never)
#define STACK_BYTES (1 << 16)

static volatile int never;
static long turns = 100000;

/* The array gives it a frame, where frame pointers are kept. */
FUNCTION void leaf(long left)
{
	volatile char frame[256];

	while (left--)
		frame[0] = 0;
}

FUNCTION void serve(void)
{
	leaf(turns);
	RETURN_HERE;
}

#ifdef __GLIBC__
static ucontext_t home, task;

FUNCTION void in_fiber(void)
{
	FOREVER {
		serve();
		swapcontext(&task, &home);
	}
}

FUNCTION void run_fiber(void)
{
	getcontext(&task);
	task.uc_stack = (stack_t){.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
	makecontext(&task, in_fiber, 0);
	FOREVER swapcontext(&home, &task);
}
#endif

FUNCTION void *in_thread(void *unused)
{
	FOREVER serve();
	return unused;
}

FUNCTION void *replace_program(void *argv)
{
	leaf(200000000);
	execv(*(char **)argv, argv);
	exit(1);
}

FUNCTION void start_thread_and_wait(void *(*function)(void *), void *argument)
{
	pthread_t thread;

	pthread_create(&thread, NULL, function, argument);
	pthread_join(thread, NULL);
}

FUNCTION void on_second_signal(int number)
{
	serve();
	RETURN_HERE;
}

FUNCTION void on_signal(int number)
{
	raise(SIGUSR2);
	RETURN_HERE;
}

FUNCTION void take_signal(void)
{
	raise(SIGUSR1);
	RETURN_HERE;
}

FUNCTION void spawn_and_wait(char **argv)
{
	pid_t pid;

	posix_spawn(&pid, *argv, NULL, NULL, argv, argv + 1);
	wait(NULL);
}

FUNCTION void vfork_and_wait(void)
{
	if (!vfork())
		_exit(0);
	wait(NULL);
}

/* A library calls it, and so its frame pointer leads nowhere. */
FUNCTION int compare(const void *a, const void *b)
{
	FOREVER serve();
	return 0;
}

#ifdef __x86_64__
#define IN_ASSEMBLY(name, body) \
	asm(".text; .type " #name ", @function; " #name ": " body "; .size " #name ", .-" #name)
/* No rule can be inferred for a function with this in it. */
#define UNREADABLE "sub %rdi, %rsp; add %rdi, %rsp;"

FUNCTION __attribute__((noreturn)) void in_bare_fiber(void)
{
	for (;;)
		serve();
}

void run_bare_fiber(void *top), stray_zero(void), null_chain(void), with_frame(void);
IN_ASSEMBLY(run_bare_fiber, "mov %rdi, %rsp; push $0; jmp in_bare_fiber");
/* Its rule leaves out the push, and so finds a zero for the return address. */
IN_ASSEMBLY(stray_zero, ".cfi_startproc; push $0; call serve; pop %rax; ret; .cfi_endproc");
/* Its frame pointer leads to two zeros. */
IN_ASSEMBLY(null_chain, "push %rbp; push $0; push $0; mov %rsp, %rbp;" UNREADABLE
			"call serve; pop %rax; pop %rax; pop %rbp; ret");
/* The frame pointer in `without_frame` is that of `with_frame`, and would skip it. */
IN_ASSEMBLY(without_frame, "push %rax; call serve;" UNREADABLE "pop %rax; ret");
IN_ASSEMBLY(with_frame, "push %rbp; mov %rsp, %rbp; call without_frame; pop %rbp; ret");

/* mov $100000, %ecx; 1: dec %ecx; jnz 1b; ret */
#define STUB "\xb9\xa0\x86\x01\x00\xff\xc9\x75\xfc\xc3"
/* push %rbp; mov %rsp, %rbp; call STUB; pop %rbp; ret */
static const char generated[] = "\x55\x48\x89\xe5\xe8\x02\x00\x00\x00\x5d\xc3" STUB;

FUNCTION void call_generated(void)
{
	void (*code)(void) = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC,
				  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	memcpy(code, generated, sizeof(generated));
	FOREVER code();
}
#endif

int main(int argc, char **argv)
{
	static char stack[STACK_BYTES] __attribute__((aligned(16)));
	struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK};

#define SHAPE(name, call)           \
	if (!strcmp(argv[1], name)) \
		FOREVER call
	sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof(stack)}, NULL);
	sigaction(SIGUSR1, &action, NULL);
	signal(SIGUSR2, on_second_signal);
	if (argc > 2 && atol(argv[2]))
		turns = atol(argv[2]);
	SHAPE("main", serve());
	SHAPE("thread", start_thread_and_wait(in_thread, NULL));
	SHAPE("thread-exec", start_thread_and_wait(replace_program, argv + 2));
	SHAPE("signals", take_signal());
	SHAPE("spawn", spawn_and_wait(argv + 2));
	SHAPE("vfork", vfork_and_wait());
	SHAPE("callback", qsort(stack, 8, 1, compare));
#ifdef __GLIBC__
	SHAPE("fiber", run_fiber());
#endif
#ifdef __x86_64__
	SHAPE("bare-fiber", run_bare_fiber(stack + sizeof(stack)));
	SHAPE("stray-zero", stray_zero());
	SHAPE("null-chain", null_chain());
	SHAPE("skipping", with_frame());
	SHAPE("stub", call_generated());
#endif
	return 2;
}
