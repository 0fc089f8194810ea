/* A library that takes and sets the first 70 pthread keys, before the program can have any. */
#include <pthread.h>

static char values[70][256];

__attribute__((constructor)) static void take_keys(void)
{
	for (int i = 0; i < 70; i++) {
		pthread_key_t key;

		pthread_key_create(&key, NULL);
		pthread_setspecific(key, values[i]);
	}
}
