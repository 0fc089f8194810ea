/* hung SHAPE [ARGUMENT]: programs that have stopped before anyone looks. Each thread names itself
 * "stuck" just before the call that it does not return from.
 *
 *   deadlock      two threads wait for each other's lock, and the first thread for them
 *   beside        the same, with a fourth that naps in a loop
 *   orphans       the same, but the first thread has ended
 *   crowd N       N threads wait on one condition, and the first for them
 *   deep N        waits below N calls, each with a kilobyte of stack */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define NAMED __attribute__((noinline))
#define HANG(call) (prctl(PR_SET_NAME, "stuck"), call)

static pthread_mutex_t left = PTHREAD_MUTEX_INITIALIZER, right = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both_hold_one;
static pthread_cond_t never = PTHREAD_COND_INITIALIZER;

NAMED void take_both(pthread_mutex_t *first, pthread_mutex_t *second)
{
	pthread_mutex_lock(first);
	pthread_barrier_wait(&both_hold_one);
	HANG(pthread_mutex_lock(second));
	abort();
}

NAMED void *left_first(void *unused)
{
	take_both(&left, &right);
	return NULL;
}

NAMED void *right_first(void *unused)
{
	take_both(&right, &left);
	return NULL;
}

NAMED void *heartbeat(void *unused)
{
	for (;;)
		usleep(20000);
}

NAMED void *idle_worker(void *unused)
{
	pthread_mutex_lock(&left);
	for (;;)
		HANG(pthread_cond_wait(&never, &left));
}

NAMED int descend(int calls)
{
	volatile char room[1024] = {};

	return (calls ? descend(calls - 1) : HANG(pause())) + room[calls % sizeof(room)];
}

static pthread_t start(void *(*function)(void *), void *argument)
{
	pthread_attr_t small;
	pthread_t thread;

	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 128 << 10);
	if (pthread_create(&thread, &small, function, argument))
		abort();
	return thread;
}

int main(int count, char **words)
{
	const char *shape = words[1];
	pthread_t last = 0;

	if (!strcmp(shape, "deep"))
		return descend(atoi(words[2]));
	if (!strcmp(shape, "crowd")) {
		for (int i = 0; i < atoi(words[2]); i++)
			last = start(idle_worker, NULL);
	} else {
		pthread_barrier_init(&both_hold_one, NULL, 2);
		if (!strcmp(shape, "beside"))
			start(heartbeat, NULL);
		start(left_first, NULL);
		last = start(right_first, NULL);
	}
	if (!strcmp(shape, "orphans"))
		pthread_exit(NULL);
	return HANG(pthread_join(last, NULL));
}
