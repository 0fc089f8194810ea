/* The least that a JIT compiler's runtime can be. It reads the frames of workloads/jitted.c. */
#include "unwind/handover.h"

#define FRAME_BYTES 24

int jitted_unwind(void)
{
	struct sample *sample = sample_in_progress();
	struct walk *walk;
	u64 caller;

	if (!sample || sample->walk.has_ended)
		return 0;
	walk = &sample->walk;
	if (!READ_USER(&caller, sizeof(caller), walk->sp + FRAME_BYTES))
		return 0;
	add_runtime_frame(sample, user_u64(walk->sp), 0);
	return return_to(walk, caller, walk->sp + FRAME_BYTES + 8, frame_pointer_of(walk));
}
