/* Programs that block in known ways. Each prints what it measured of itself, as JSON. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define NAMED __attribute__((noinline))

static long long now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* The scheduler's own figure for this thread's waits for a CPU. */
static long long queued_ns(void)
{
	long long ran_ns, waited_ns;
	FILE *file = fopen("/proc/thread-self/schedstat", "r");

	if (!file || fscanf(file, "%lld %lld", &ran_ns, &waited_ns) != 2)
		abort();
	fclose(file);
	return waited_ns;
}

static long switches(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_nvcsw + usage.ru_nivcsw;
}

static inline __attribute__((always_inline)) long long nap(long microseconds)
{
	long long started_ns = now_ns();

	usleep(microseconds);
	return now_ns() - started_ns;
}

NAMED long long long_nap(long unit_us) { return nap(3 * unit_us); }
NAMED long long short_nap(long unit_us) { return nap(unit_us); }
NAMED long long warm_up(void) { return nap(5000); }

static void warm_up_until(const char *path)
{
	while (access(path, F_OK))
		warm_up();
}

NAMED void naps(long rounds, long unit_us)
{
	long long long_ns = 0, short_ns = 0;

	for (long i = 0; i < rounds; i++) {
		long_ns += long_nap(unit_us);
		short_ns += short_nap(unit_us);
	}
	printf("{\"long_nap\": %lld, \"short_nap\": %lld, \"switches\": %ld}\n", long_ns, short_ns,
	       switches());
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t is_held;

NAMED void *hold_lock(void *unused)
{
	pthread_mutex_lock(&mutex);
	pthread_barrier_wait(&is_held);
	usleep(20000);
	pthread_mutex_unlock(&mutex);
	return NULL;
}

NAMED long long want_lock(void)
{
	long long started_ns = now_ns();

	pthread_mutex_lock(&mutex);
	pthread_mutex_unlock(&mutex);
	return now_ns() - started_ns;
}

NAMED void contend(long rounds)
{
	long long waited_ns = 0;
	pthread_t holder;

	pthread_barrier_init(&is_held, NULL, 2);
	for (long i = 0; i < rounds; i++) {
		pthread_create(&holder, NULL, hold_lock, NULL);
		pthread_barrier_wait(&is_held);
		waited_ns += want_lock();
		pthread_join(holder, NULL);
	}
	printf("{\"want_lock\": %lld}\n", waited_ns);
}

NAMED void save_file(const char *path, long rounds)
{
	static char data[1 << 16];
	int fd = open(path, O_WRONLY | O_CREAT, 0600);

	for (long i = 0; i < rounds; i++)
		if (write(fd, data, sizeof(data)) < 0 || fsync(fd))
			abort();
	printf("{}\n");
}

static volatile int is_done;

NAMED void *hog(void *unused)
{
	while (!is_done)
		;
	return NULL;
}

NAMED void compete(long long for_ns)
{
	for (long long until_ns = now_ns() + for_ns; now_ns() < until_ns;)
		;
}

/* Shares its CPU with a hog: first spinning, then napping in a class that never preempts one. */
NAMED void crowded(long rounds)
{
	long long before_ns, between_ns;
	pthread_t other;

	pthread_create(&other, NULL, hog, NULL);
	sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
	before_ns = queued_ns();
	compete(rounds * 5000000LL);
	between_ns = queued_ns();
	for (long i = 0; i < rounds; i++)
		short_nap(2000);
	printf("{\"compete\": %lld, \"short_nap\": %lld}\n", between_ns - before_ns,
	       queued_ns() - between_ns);
	is_done = 1;
	pthread_join(other, NULL);
}

/* Opening a FIFO blocks until the other end is opened. */
NAMED void wait_for_writer(const char *path)
{
	long long started_ns = now_ns();

	close(open(path, O_RDONLY));
	printf("{\"wait_for_writer\": %lld}\n", now_ns() - started_ns);
}

static int there[2], back[2];

NAMED void *pong(void *unused)
{
	char ball;

	while (read(there[0], &ball, 1) == 1 && write(back[1], &ball, 1) == 1)
		;
	return NULL;
}

/* Prints a line for every so many round trips, with the time and its own CPU time. */
NAMED void ping(long trips)
{
	struct timespec used;
	pthread_t other;
	char ball = 0;

	if (pipe(there) || pipe(back) || pthread_create(&other, NULL, pong, NULL))
		abort();
	for (;;) {
		for (long i = 0; i < trips; i++)
			if (write(there[1], &ball, 1) != 1 || read(back[0], &ball, 1) != 1)
				abort();
		clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
		printf("[%lld, %lld]\n", now_ns(), used.tv_sec * 1000000000LL + used.tv_nsec);
		fflush(stdout);
	}
}

/* sleepers OUTPUT GO SHAPE ARGUMENT...: it naps until the file GO exists, so that its unwind tables
 * can be ready by then. */
int main(int count, char **words)
{
	const char *shape = words[3];

	if (!freopen(words[1], "w", stdout))
		return 1;
	warm_up_until(words[2]);
	if (!strcmp(shape, "naps"))
		naps(atol(words[4]), atol(words[5]));
	else if (!strcmp(shape, "contend"))
		contend(atol(words[4]));
	else if (!strcmp(shape, "fsync"))
		save_file(words[4], atol(words[5]));
	else if (!strcmp(shape, "crowded"))
		crowded(atol(words[4]));
	else if (!strcmp(shape, "fifo"))
		wait_for_writer(words[4]);
	else if (!strcmp(shape, "pingpong"))
		ping(atol(words[4]));
	return 0;
}
