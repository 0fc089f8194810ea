/* Prints what the agent assumes of CPython's structs, as one version's own headers have it. */
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#include <stddef.h>

#define MINOR PY_MINOR_VERSION
#if MINOR >= 14
#include <internal/pycore_interpframe.h>
#elif MINOR >= 11
#include <internal/pycore_frame.h>
#endif

#define SHOW(name, value) printf("%s %zu\n", #name, (size_t)(value))
#define AT(name, type, member) SHOW(name, offsetof(type, member))

static unsigned state_bits(int kind, int compact, int ascii)
{
	PyASCIIObject text = {.state = {.kind = kind, .compact = compact, .ascii = ascii}};
	unsigned char bits;

	memcpy(&bits, &text.state, 1);
	return bits;
}

int main(void)
{
	AT(thread_interpreter, PyThreadState, interp);
	AT(thread_next, PyThreadState, next);
	AT(thread_id, PyThreadState, thread_id);
	AT(object_type, PyObject, ob_type);
	AT(type_size, PyTypeObject, tp_basicsize);
	AT(code_file, PyCodeObject, co_filename);
	AT(code_first_line, PyCodeObject, co_firstlineno);
	AT(code_lines, PyCodeObject, co_linetable);
	AT(object_length, PyASCIIObject, length);
	AT(object_length, PyVarObject, ob_size);
	AT(text_state, PyASCIIObject, state);
	SHOW(text_kind_bits, state_bits(7, 0, 0));
	SHOW(text_compact_bit, state_bits(0, 1, 0));
	SHOW(text_ascii_bit, state_bits(0, 0, 1));
	SHOW(ascii_data, sizeof(PyASCIIObject));
	SHOW(compact_data, sizeof(PyCompactUnicodeObject));
	AT(compact_data, PyUnicodeObject, data);
	AT(bytes_data, PyBytesObject, ob_sval);

#if MINOR < 12
	AT(runtime_interpreters, _PyRuntimeState, interpreters.head);
	AT(interpreter_next, PyInterpreterState, next);
	AT(interpreter_runtime, PyInterpreterState, runtime);
#endif

#if MINOR == 10
	AT(thread_never_null, PyThreadState, cframe);
	AT(interpreter_threads, PyInterpreterState, tstate_head);
	AT(thread_frame, PyThreadState, frame);
	AT(frame_previous, PyFrameObject, f_back);
	AT(frame_code, PyFrameObject, f_code);
	AT(frame_instruction, PyFrameObject, f_lasti);
	AT(code_name, PyCodeObject, co_name);
	SHOW(code_size, sizeof(PyCodeObject));
#else
	AT(thread_never_null, PyThreadState, interp);
	AT(frame_previous, _PyInterpreterFrame, previous);
	AT(code_name, PyCodeObject, co_qualname);
	AT(code_size, PyCodeObject, co_code_adaptive);
#endif

#if MINOR == 11 || MINOR == 12
	AT(thread_frame, PyThreadState, cframe);
	AT(cframe_frame, _PyCFrame, current_frame);
	AT(frame_code, _PyInterpreterFrame, f_code);
	AT(frame_instruction, _PyInterpreterFrame, prev_instr);
#elif MINOR >= 13
	AT(thread_frame, PyThreadState, current_frame);
	AT(frame_code, _PyInterpreterFrame, f_executable);
	AT(frame_instruction, _PyInterpreterFrame, instr_ptr);
	AT(debug_version, _Py_DebugOffsets, version);
	AT(debug_free_threaded, _Py_DebugOffsets, free_threaded);
	AT(debug_thread_frame, _Py_DebugOffsets, thread_state.current_frame);
	AT(debug_thread_id, _Py_DebugOffsets, thread_state.thread_id);
#endif

#if MINOR == 11
	AT(interpreter_threads, PyInterpreterState, threads.head);
	AT(frame_entry, _PyInterpreterFrame, is_entry);
#elif MINOR >= 12
	AT(frame_entry, _PyInterpreterFrame, owner);
	AT(code_version, PyCodeObject, co_version);
#endif

#if MINOR >= 14
	SHOW(entry_owner, FRAME_OWNED_BY_INTERPRETER);
#elif MINOR >= 12
	SHOW(entry_owner, FRAME_OWNED_BY_CSTACK);
#endif
}
