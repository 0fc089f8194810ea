/* Ruby's frames. They are in an array of the VM's own, which is read whole once the native frames
 * have ended. The agent finds their places among those. The native walk needs help only in the code
 * that Ruby has compiled.
 *
 * The steps are in the headers. Here each becomes a function, which the verifier checks once. */
#include "runtimes/ruby_frames.h"
#include "runtimes/ruby_jit.h"

/* Some control frames are hidden, so this is more than a stack can have. */
#define MAX_LINKS 768

static __always_inline struct ruby_walk *ruby_walk(void)
{
	return array_entry(MAP(RUBY_WALK), 0);
}

int ruby_copy_string(void)
{
	struct ruby_walk *walk = ruby_walk();

	return walk ? read_string(walk) : 0;
}

int ruby_find_variable(void)
{
	struct ruby_walk *walk = ruby_walk();

	return walk ? find_variable(walk) : 0;
}

int ruby_hash_text(void)
{
	struct ruby_walk *walk = ruby_walk();

	return walk ? hash_text(walk) : 0;
}

int ruby_identify(void)
{
	struct ruby_walk *walk = ruby_walk();

	return walk ? identify_function(walk) : 0;
}

int ruby_describe(void)
{
	struct sample *sample = sample_in_progress();
	struct ruby_walk *walk = ruby_walk();

	return sample && walk ? describe(sample, walk) : 0;
}

int ruby_hold_frame(void)
{
	struct sample *sample = sample_in_progress();
	struct ruby_walk *walk = ruby_walk();

	return sample && walk ? hold_frame(sample, walk) : 0;
}

int ruby_follow(void)
{
	struct sample *sample = sample_in_progress();
	struct ruby_walk *walk = ruby_walk();

	return sample && walk ? follow_link(sample, walk) : 0;
}

int ruby_begin(void)
{
	struct sample *sample = sample_in_progress();
	struct ruby_walk *walk = ruby_walk();

	return sample && walk ? begin_chain(sample, walk) : 0;
}

int ruby_holds_call_site(void)
{
	struct sample *sample = sample_in_progress();
	struct ruby_walk *walk = ruby_walk();

	return sample && walk ? holds_call_site(sample, walk) : 0;
}

int ruby_leave_compiled_code(void)
{
	struct sample *sample = sample_in_progress();
	struct ruby_walk *walk = ruby_walk();

	return sample && walk ? leave_compiled_code(&sample->walk, walk) : 0;
}

int ruby_unwind(void)
{
	struct sample *sample = sample_in_progress();
	struct ruby_walk *walk = ruby_walk();
	struct ruby_process *process;

	if (!sample || !walk)
		return 0;
	if (!(process = bpf_map_lookup_elem(MAP(RUBY_PROCESSES), &sample->walk.adopted)))
		return 0;
	walk->process = *process;
	if (sample->walk.is_first_turn)
		walk->call_site = 0;
	if (!sample->walk.has_ended)
		return CALL(ruby_leave_compiled_code);
	if (!sample->user_frames || !CALL(ruby_begin))
		return 0;
#pragma nounroll
	for (u32 i = 0; i < MAX_LINKS; i++) {
		int outcome = CALL(ruby_follow);

		if (outcome == CHAIN_ENDS)
			return 0;
		if (outcome == NEEDS_DESCRIPTION) {
			CALL(ruby_describe);
			CALL(ruby_hold_frame);
		}
	}
	return end_chain(sample, walk, 0);
}
