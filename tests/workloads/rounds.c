/* A workload whose every stack says when it ran. Usage: rounds LOG
 *
 * Each round works briefly and then sleeps, below a chain of calls that spells the round's number
 * in binary. So a sample can be dated without any clock of the profiler's. A line of LOG has a
 * round's number; its start, the end of its work and its end, by the monotonic clock; for how long
 * it worked on a CPU; in how many runs; and how often the scheduler took the CPU from it, which
 * may be too briefly to end a run. Times are in nanoseconds.
 *
 * Build with -O1 -fno-omit-frame-pointer -fno-optimize-sibling-calls. */
#include <stdio.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define FUNCTION __attribute__((noipa))
#define BITS 20
#define WORK_NS 15000000
#define SLEEP_US 335000
/* Longer than an interrupt: another task, or the machine's host, had the CPU. */
#define BREAK_NS 200000

static long started_ns, worked_until_ns, ended_ns, ran_ns, runs;

static long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000L + now.tv_nsec;
}

static long preemptions(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_nivcsw;
}

FUNCTION void work_and_sleep(void)
{
	long last_ns = started_ns = now_ns();

	for (ran_ns = 0, runs = 1; ran_ns < WORK_NS; last_ns = worked_until_ns) {
		for (volatile int turn = 0; turn < 2000; turn++)
			;
		worked_until_ns = now_ns();
		if (worked_until_ns - last_ns < BREAK_NS)
			ran_ns += worked_until_ns - last_ns;
		else
			runs++;
	}
	usleep(SLEEP_US);
	ended_ns = now_ns();
}

FUNCTION void one(int left, long number);
FUNCTION void zero(int left, long number);

/* A walk by frame pointers skips the caller of a libc function: so this one is to spare. */
FUNCTION void spare(void)
{
	work_and_sleep();
}

static inline __attribute__((always_inline)) void spell(int left, long number)
{
	if (left)
		(number & 1 ? one : zero)(left - 1, number >> 1);
	else
		spare();
}

FUNCTION void one(int left, long number)
{
	spell(left, number);
}

FUNCTION void zero(int left, long number)
{
	spell(left, number);
}

int main(int argc, char **argv)
{
	FILE *log = argc == 2 ? fopen(argv[1], "w") : NULL;

	if (!log)
		return 2;
	for (long number = 0; number < 1 << BITS; number++) {
		long before = preemptions();

		spell(BITS, number);
		fprintf(log, "%ld %ld %ld %ld %ld %ld %ld\n", number, started_ns, worked_until_ns,
			ended_ns, ran_ns, runs, preemptions() - before);
		fflush(log);
	}
	return 0;
}
