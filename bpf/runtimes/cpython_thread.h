/* Finding the running thread's innermost Python frame.
 *
 * Neither the GIL's holder nor CPython's thread-local variable will do: a thread that has released
 * the GIL is in neither. Each PyThreadState holds its thread's pthread_self(), though, and the
 * kernel knows the thread pointer. That needs no libc's internals, and no PID namespace. */
#pragma once
#include "include/task.h"
#include "runtimes/cpython_shared.h"

/* pthread_self() is the thread pointer on x86-64, and a little below it on aarch64. */
#define MAX_PTHREAD_BYTES 4096
#define MAX_SAMPLES_BETWEEN_SEARCHES 63

static __always_inline bool runs_on(struct cpython_process *python, u64 state, u64 thread_pointer)
{
	return thread_pointer - user_u64(state + python->thread_id) < MAX_PTHREAD_BYTES;
}

/* A state that has been freed may still hold its thread's id, but nothing points to it. */
static __always_inline bool is_listed(struct cpython_process *python, u64 state, u64 interpreter)
{
	u64 previous = user_u64(state + PYTHON_THREAD_PREVIOUS);

	return state == user_u64(previous ? previous + PYTHON_THREAD_NEXT :
					    interpreter + python->interpreter_threads);
}

static __always_inline u64 frame_of(struct cpython_process *python, u64 state)
{
	u64 frame = user_u64(state + python->thread_frame);

	if (python->minor - 11 < 2)
		frame = user_u64(frame + python->cframe_frame);
	return frame;
}

static __always_inline u64 newest_serial(struct cpython_process *python, u64 interpreter)
{
	return user_u64(user_u64(interpreter + python->interpreter_threads) + python->thread_serial);
}

/* A thread may have a state in each interpreter, and before 3.12 it lends its id to the state of a
 * thread that it is starting. So the one to take is the newest that has a frame. */
static __always_inline u64 search(struct cpython_process *python, u64 interpreter,
				  u64 thread_pointer, struct cpython_thread *found)
{
	u64 state = user_u64(interpreter + python->interpreter_threads), frame;

	for (u32 i = 0; i < MAX_PYTHON_THREADS; i++) {
		if (!state) {
			if (!(interpreter = user_u64(interpreter + python->interpreter_next)))
				break;
			state = user_u64(interpreter + python->interpreter_threads);
			continue;
		}
		if (runs_on(python, state, thread_pointer)) {
			found->state = state;
			if ((frame = frame_of(python, state)))
				return frame;
		}
		state = user_u64(state + PYTHON_THREAD_NEXT);
	}
	return 0;
}

static __always_inline u64 innermost_frame(struct cpython_process *python, u64 salt)
{
	u64 thread_pointer = read_u64(bpf_get_current_task() + TASK_THREAD_POINTER);
	u64 interpreter = user_u64(python->runtime + python->runtime_interpreters);
	u64 key = mix(salt, thread_pointer), frame;
	struct cpython_thread *known, found = {};

	if (!interpreter || !thread_pointer)
		return 0;
	known = bpf_map_lookup_elem(MAP(PY_THREADS), &key);
	if (!known) {
		bpf_map_update_elem(MAP(PY_THREADS), &key, &found, BPF_ANY);
		if (!(known = bpf_map_lookup_elem(MAP(PY_THREADS), &key)))
			return 0;
	}
	/* With several interpreters, a thread can move between states that both stay valid. */
	if (!user_u64(interpreter + python->interpreter_next)) {
		u64 state = known->state;

		if (state && runs_on(python, state, thread_pointer) &&
		    is_listed(python, state, interpreter)) {
			frame = frame_of(python, state);
			if (frame || known->newest == newest_serial(python, interpreter))
				return frame;
		} else if (!state && known->wait &&
			   known->newest == newest_serial(python, interpreter)) {
			known->wait--;
			return 0;
		}
	}
	/* A thread that is just starting has no state yet, so the first miss brings no wait. */
	found.newest = newest_serial(python, interpreter);
	found.wait = known->next_wait;
	found.next_wait = (2 * found.wait + 1) & MAX_SAMPLES_BETWEEN_SEARCHES;
	*known = found;
	return search(python, interpreter, thread_pointer, known);
}
