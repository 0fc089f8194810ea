"""bpf/runtimes/cpython.c on recorded interpreters. The truth is the script that they were running,
which each case has among its arguments."""

import platform

import pytest

from fleetprof_agent.bpfload.layout import shared, unpacker
from fleetprof_agent.runtimes.cpython.codes import Codes
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tools.pythons import SUPPORTED
from tools.recorded.case import load
from tools.recorded.replay import Policy, replay

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"
)

FUNCTIONS = ["wait", "view", "direct", "__call__", "__call__", "<module>"]
LINES = [6, 7, 8, 5, 5, 9]


def python_frames(tick):
    codes, header_bytes = Codes(), len(bytes(shared.runtime_record()))
    for record in tick.records:
        if record[0] == shared.RECORD_RUNTIME:
            codes.add_record(unpacker(shared.runtime_record)(record).id, record[header_bytes:])
    words = tick.stacks[0].runtime_words
    pairs = list(zip(words[1::3], words[2::3], strict=True))
    return [(each.name.rpartition(".")[2], each.line) for (each,) in codes.frames(None, pairs)]


@pytest.mark.parametrize("mode", ["Auto", "FramePointer"])
@pytest.mark.parametrize("version", SUPPORTED)
def test_all_frames_are_read_however_far_the_native_walk_gets(version, mode):
    tick = replay(load(f"cpython-{version}"), [Policy(mode)])
    assert python_frames(tick) == list(zip(FUNCTIONS, LINES, strict=True))
    assert tick.stacks[0].runtime_words[-1] >> 32 & shared.RUNTIME_OUTERMOST


@pytest.mark.parametrize("version", SUPPORTED)
def test_the_layout_that_is_picked_is_that_of_the_version(version):
    (stack,) = replay(load(f"cpython-{version}-thread")).stacks
    minors = {each >> 32 + shared.PYTHON_MINOR_SHIFT for each in stack.runtime_words[2::3]}
    assert minors == {int(version.removeprefix("3."))}


@pytest.mark.parametrize("version", SUPPORTED)
def test_the_state_of_another_thread_is_not_taken(version):
    """Here the thread has the same keys, and another pthread_self()."""
    case = load(f"cpython-{version}")
    own = case.thread_pointer.to_bytes(8, "little").hex()
    case.memory = {at: chunk.replace(own, "10" * 8) for at, chunk in case.memory.items()}
    assert not replay(case).stacks[0].runtime_words


def test_a_frame_that_is_not_one_ends_the_chain_and_says_so():
    case = load("cpython-3.12")
    code_bytes, reads, read = 144, [], case.read
    case.read = lambda at, size: reads.append((at, size)) or read(at, size)
    replay(case)
    third_code = [at for at, size in reads if size == code_bytes][2]
    case.write(third_code + shared.PYTHON_OBJECT_TYPE, bytes(8))
    tick = replay(case)
    assert python_frames(tick) == [("wait", 6), ("view", 7)]
    assert tick.stacks[0].runtime_words[-1] >> 32 & 0xFF == shared.RUNTIME_CALLER_LOST
