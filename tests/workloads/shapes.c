/* Workloads of known shape. Usage: shapes SHAPE [ARGUMENT] [CPU_SECONDS]
 *
 * Build with -O1 -fno-omit-frame-pointer -fno-optimize-sibling-calls. Without CPU_SECONDS a shape
 * runs until it is killed. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa))

static double cpu_limit_s = 1e9;
static unsigned long random_state = 88172645463325252UL;

static double cpu_s(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static unsigned long next_random(void)
{
	random_state ^= random_state << 13;
	random_state ^= random_state >> 7;
	return random_state ^= random_state << 17;
}

/* The array makes even a leaf function set up its frame. */
static inline __attribute__((always_inline)) void burn(long turns)
{
	volatile char frame[256];
	unsigned long value = 1;

	frame[0] = 0;
	while (turns--) {
		value = value * value + 3;
		asm volatile("" : "+r"(value));
	}
	frame[1] = frame[0];
}

#define BURNER(name) FUNCTION __attribute__((aligned(64))) void name(long turns) { burn(turns); }
BURNER(sixty) BURNER(thirty) BURNER(ten) BURNER(leaf) BURNER(in_thread) BURNER(in_child)

/* Of random length, so that no sampling rate can keep step with it. */
FUNCTION void split(void)
{
	long unit = 20000 + next_random() % 20000;

	sixty(6 * unit);
	thirty(3 * unit);
	ten(unit);
}

FUNCTION void descend(int levels)
{
	if (levels > 1)
		descend(levels - 1);
	else
		leaf(2000000);
}

/* Each bit of the path picks one of two functions: 2^levels distinct stacks. */
FUNCTION void right(int levels, unsigned long path);

FUNCTION void left(int levels, unsigned long path)
{
	if (!levels)
		leaf(20000);
	else
		(path & 1 ? right : left)(levels - 1, path >> 1);
}

FUNCTION void right(int levels, unsigned long path)
{
	if (!levels)
		leaf(20001);
	else
		(path & 1 ? right : left)(levels - 1, path >> 1);
}

FUNCTION void burst(void)
{
	double until_s = cpu_s() + 0.003;

	while (cpu_s() < until_s)
		leaf(20000);
	usleep(40000 + next_random() % 20000);
}

FUNCTION void read_zeroes(void)
{
	static char buffer[1 << 20];
	static int fd;

	if (!fd)
		fd = open("/dev/zero", O_RDONLY);
	/* Several, so that they outweigh the caller's look at the clock under emulation too. */
	for (int i = 0; i < 8; i++)
		if (read(fd, buffer, sizeof(buffer)) < 0)
			exit(1);
}

FUNCTION void spend(void (*function)(long), double seconds)
{
	for (double until_s = cpu_s() + seconds; cpu_s() < until_s;)
		function(1000000);
}

FUNCTION void *thread_main(void *unused)
{
	spend(in_thread, 0.3);
	return unused;
}

/* Starts a thread, forks, loads a library, and then becomes another program. */
FUNCTION int change(const char *library, char **next_program)
{
	pthread_t thread;

	spend(leaf, 0.3);
	pthread_create(&thread, NULL, thread_main, NULL);
	pthread_join(thread, NULL);
	if (!fork()) {
		spend(in_child, 0.3);
		_exit(0);
	}
	wait(NULL);
	spend(dlsym(dlopen(library, RTLD_NOW), "in_library"), 0.3);
	return execv(next_program[0], next_program);
}

int main(int argc, char **argv)
{
	const char *shape = argv[1];
	int argument = argc > 2 ? atoi(argv[2]) : 0;

	if (!strcmp(shape, "change"))
		return change(argv[2], argv + 3);
	if (argc > 3)
		cpu_limit_s = atof(argv[3]);
	random_state += getpid();
	while (cpu_s() < cpu_limit_s) {
		for (int i = 0; i < 10; i++) {
			if (!strcmp(shape, "split"))
				split();
			else if (!strcmp(shape, "deep"))
				descend(argument);
			else if (!strcmp(shape, "many"))
				left(argument, next_random());
			else if (!strcmp(shape, "bursts"))
				burst();
			else if (!strcmp(shape, "kernel"))
				read_zeroes();
			else
				return 2;
		}
	}
	return 0;
}
