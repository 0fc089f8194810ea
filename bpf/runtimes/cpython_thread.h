/* Finding the thread's innermost Python frame, and the layout to read it by, with no help from the
 * agent.
 *
 * CPython keeps each thread's PyThreadState under a pthread key, also while the thread has released
 * the GIL. So each value of the thread's keys is tried against each layout. One fits if the state
 * holds this thread's pthread_self(), and leads to a frame whose code object has that version's
 * size. That takes a dozen reads, so nothing is remembered, and nothing can go stale. */
#pragma once
#include "include/sample.h"
#include "runtimes/cpython_objects.h"

/* pthread_self() is the thread pointer on x86-64, and a little below it on aarch64. */
#define MAX_PTHREAD_BYTES 4096
/* Up to and including the last member that is read, in any version. */
#define STATE_BYTES 184
/* A loop that is starting has its link in the chain before its frame. */
#define LINKS_TO_A_FRAME 2

#define OF_STATE(walk, offset) (*(u64 *)((walk)->state + ((offset) & (256 - sizeof(u64)))))

static __always_inline bool is_own(struct sample *sample, u64 thread_id)
{
	return sample->walk.thread_pointer - thread_id < MAX_PTHREAD_BYTES;
}

/* Takes what a state has at `thread_frame`. */
static __always_inline u64 frame_at(struct cpython_layout *python, u64 pointer)
{
	return python->minor - 11 < 2 ? user_u64(pointer + python->cframe_frame) : pointer;
}

/* A thread may have a state in each interpreter, and it lends its id to the state of a thread that
 * it is starting. So the one to take is the newest that has a frame. */
static __always_inline u64 search(struct sample *sample, struct cpython_layout *python,
				  u64 interpreter)
{
	u64 state = user_u64(interpreter + python->interpreter_threads), frame;

	for (u32 i = 0; i < MAX_PYTHON_THREADS; i++) {
		if (!state) {
			if (!(interpreter = user_u64(interpreter + PYTHON_INTERPRETER_NEXT)))
				break;
			state = user_u64(interpreter + python->interpreter_threads);
			continue;
		}
		if (is_own(sample, user_u64(state + python->thread_id)) &&
		    (frame = frame_at(python, user_u64(state + python->thread_frame))))
			return frame;
		state = user_u64(state + PYTHON_THREAD_NEXT);
	}
	return 0;
}

/* From 3.12 the key follows the thread from one state to another. Before, it stays with the first. */
static __always_inline u64 innermost_frame(struct sample *sample, struct cpython_walk *walk)
{
	struct cpython_layout *python = &walk->layout;
	u64 frame = frame_at(python, OF_STATE(walk, python->thread_frame)), runtime, newest;

	if (python->minor >= 12)
		return frame;
	runtime = user_u64(OF_STATE(walk, PYTHON_THREAD_INTERPRETER) + python->interpreter_runtime);
	newest = user_u64(runtime + python->runtime_interpreters);
	if (!newest || (frame && !user_u64(newest + PYTHON_INTERPRETER_NEXT)))
		return frame;
	return search(sample, python, newest);
}

static __always_inline bool leads_to_code(struct cpython_walk *walk)
{
	u64 frame = walk->frame;

	for (u32 i = 0; i < LINKS_TO_A_FRAME && frame && read_link(walk, frame); i++) {
		if (!is_call_from_c(walk))
			return is_code_type(walk, user_u64(code_of_link(walk) + PYTHON_OBJECT_TYPE));
		frame = MEMBER(u64, walk, walk->layout.frame_previous);
	}
	return false;
}
