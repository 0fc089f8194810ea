/* Sets 128 pthread keys, and prints how many of their values bpf/runtimes/thread_keys.h finds: in the
 * main thread, and in another. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

typedef uint32_t u32;
typedef uint64_t u64;

#undef __always_inline
#define __always_inline inline
#define READ_USER(to, size, from) read_own(to, size, from)

static int ends[2];

/* Through a pipe, which refuses a bad address as the kernel's helper does. */
static int read_own(void *to, ssize_t bytes, u64 from)
{
	ssize_t written = write(ends[1], (void *)from, bytes);

	return written > 0 && read(ends[0], to, written) == bytes;
}

#include "runtimes/thread_keys.h"

#define KEYS 128

static pthread_key_t keys[KEYS];

static void *count_found(void *unused)
{
	u64 words[KEY_BLOCKS * KEY_BLOCK_WORDS];
	char values[KEYS];
	u32 count, found = 0;

	for (int i = 0; i < KEYS; i++)
		pthread_setspecific(keys[i], values + i);
	count = read_thread_keys(words, (u64)__builtin_thread_pointer());
	for (u32 i = 0; i < count; i++)
		found += words[i] == (u64)(values + found);
	printf("%u\n", found);
	return unused;
}

int main(void)
{
	pthread_t thread;

	if (pipe(ends))
		return 1;
	for (int i = 0; i < KEYS; i++)
		pthread_key_create(keys + i, NULL);
	count_found(NULL);
	pthread_create(&thread, NULL, count_found, NULL);
	return pthread_join(thread, NULL);
}
