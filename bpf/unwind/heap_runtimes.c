/* Calls the runtimes whose frames are in the heap, and remembers which of them know the process. */
#include "unwind/heap_runtimes.h"

#ifdef HAVE_BTF

/* The linker gives each tag its function, if it has one of this sort. */
#define TRY(tag, call) \
	do { \
		sample->walk.owner = tag; \
		if ((due >> tag & 1) && call) \
			found |= 1 << tag; \
	} while (0)

int read_heap_runtimes(void)
{
	struct sample *sample = sample_in_progress();
	struct process_state *process;
	u32 due, found = 0;

	if (!sample)
		return 0;
	due = heap_runtimes_due(sample);
	TRY(1, CALL(heap_runtime_1));
	TRY(2, CALL(heap_runtime_2));
	TRY(3, CALL(heap_runtime_3));
	TRY(4, CALL(heap_runtime_4));
	TRY(5, CALL(heap_runtime_5));
	TRY(6, CALL(heap_runtime_6));
	TRY(7, CALL(heap_runtime_7));
	if (IS_LATE || (sample->search.looks >= MAX_EAGER_LOOKS && !(found & ~sample->search.found)))
		return 0;
	if ((process = bpf_map_lookup_elem(MAP(PROCESSES), &sample->process_hash))) {
		process->search.looks++;
		process->search.found |= found;
	}
	return 0;
}

#endif
