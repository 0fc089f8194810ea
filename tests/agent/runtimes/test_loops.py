"""Which native frames give way to Python's. The stacks are those of a loop that clang compiled."""

import pytest

from fleetprof.profiles.model import Frame, unnamed
from fleetprof_agent.runtimes.cpython.builds import Build
from fleetprof_agent.runtimes.cpython.loops import find_loops

PYTHON = "/opt/python3.14"
TAIL_CALLS, ONE_FUNCTION = (Build("", 14, ((1000, 1000 + size),)) for size in (486, 60_000))
LOOP = Frame("_PyEval_EvalFrameDefault", binary=PYTHON, offset=1200)


def named(name):
    return Frame(name, binary=PYTHON, offset=900_000)


def stripped(binary=PYTHON):
    return Frame(unnamed(binary, 900_000), binary=binary, offset=900_000)


@pytest.mark.parametrize(
    ("native", "loops", "handlers"),
    [
        (
            [
                named("_TAIL_CALL_FOR_ITER"),
                LOOP,
                named("sort"),
                named("_TAIL_CALL_CALL.cold"),
                LOOP,
            ],
            [1, 4],
            [0, 3],
        ),
        # Only the one that the loop calls is a handler.
        ([stripped(), stripped(), LOOP, stripped(), stripped(), LOOP], [2, 5], [1, 4]),
        ([named("_Py_CheckRecursiveCall"), LOOP], [1], []),
        ([stripped("/lib/libc.so.6"), LOOP], [1], []),
        # A frame pointer has skipped the loop.
        ([named("_TAIL_CALL_LOAD_FAST"), named("_PyEval_Vector")], [0], []),
    ],
)
def test_a_tail_call_build_has_one_handler_below_each_loop(native, loops, handlers):
    assert find_loops(native, PYTHON, TAIL_CALLS) == (loops, handlers)


def test_another_build_keeps_what_its_loop_calls():
    assert find_loops([stripped(), LOOP], PYTHON, ONE_FUNCTION) == ([1], ())
