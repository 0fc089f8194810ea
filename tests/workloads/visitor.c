/* A library whose own thread now works alone, and now calls back into Python. */
#include <pthread.h>

static volatile unsigned long sink;

__attribute__((noinline)) void work_alone(void)
{
	for (unsigned long i = 0; i < 10000000; i++)
		sink += i;
}

static void *visit(void *callback)
{
	for (;;) {
		work_alone();
		((void (*)(void))callback)();
	}
}

void visit_for_ever(void (*callback)(void))
{
	pthread_t thread;

	pthread_create(&thread, 0, visit, callback);
	pthread_join(thread, 0);
}
