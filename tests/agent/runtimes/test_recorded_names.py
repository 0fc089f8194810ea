"""From recorded interpreters, through the real BPF C and the registry, to a stack as users see it.

The truth is gdb's backtrace, and the script that each case has among its arguments.
"""

import contextlib
import platform
import random

import pytest

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame
from fleetprof_agent.bpfload.layout import shared, unpacker
from fleetprof_agent.process.binaries import Binary, BinaryCache
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.runtimes.cpython.builds import Build
from fleetprof_agent.runtimes.cpython.codes import PYTHON, UNREAD
from fleetprof_agent.runtimes.cpython.runtime import Interpreter
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tools.pythons import SUPPORTED
from tools.recorded.case import load
from tools.recorded.replay import Policy, replay

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"
)

LOOP = "_PyEval_EvalFrameDefault"


@pytest.fixture(scope="module")
def named():
    """A case's frames, and whether their names are final. A native one's offset is its address."""

    def named(case, depth=512, with_records=True, minor=None):
        tick, table = replay(case, [Policy(depth=depth)]), runtimes.new_table()
        for record in tick.records:
            if with_records and record[0] == shared.RECORD_RUNTIME:
                header = unpacker(shared.runtime_record)(record)
                table.add_record(
                    header.runtime, header.id, record[len(bytes(shared.runtime_record())) :]
                )
        (stack,), image = tick.stacks, ProcessImage(1, "python", (), ())
        loop = [(each - 1, each) for each in stack.user if case.name_of(each).startswith(LOOP)]
        own_minor = int(case.arguments["command"][0].removeprefix("python:3."))
        build = Build(minor=minor or own_minor, loop=loop)
        image.runtime_state[runtimes.by_name["cpython"]] = Interpreter(Binary(b"app", None), build)
        native = [Frame(case.name_of(each), binary="app", offset=each - 1) for each in stack.user]
        marker = [TRUNCATED] if stack.truncated else [] if stack.reached_null else [INCOMPLETE]
        return table.interleave(image, native + marker, stack.runtime_words)

    with contextlib.closing(JobScheduler(BinaryCache())) as scheduler:
        runtimes = Runtimes(scheduler, Meter(lambda: (0, 0)))
        yield named


def function(frame):
    """Without the qualifiers, which 3.10 does not have."""
    return frame.name.rpartition(".")[2] if frame.kind is PYTHON else frame.name


@pytest.mark.parametrize("version", SUPPORTED)
def test_the_stack_is_gdbs_with_python_functions_in_place_of_the_loop(version, named):
    case = load(f"cpython-{version}")
    runs = [["wait"], ["view", "direct", "__call__"], ["__call__"], ["<module>"]]
    if version == "3.10":  # It enters the loop anew for every call.
        runs = [[name] for run in runs for name in run]
    expected = []
    for name in map(case.name_of, case.backtrace):
        expected += runs.pop(0) if name.startswith(LOOP) else [name]
    frames, is_final = named(case)
    assert (list(map(function, frames)), runs, is_final) == (expected, [], True)


@pytest.mark.parametrize("version", SUPPORTED)
def test_a_thread_in_a_coroutine_a_generator_and_a_constructor_reads_as_a_traceback(version, named):
    frames, _ = named(load(f"cpython-{version}-thread"))
    assert [(function(each), each.file, each.line) for each in frames if each.kind is PYTHON] == [
        ("計算", "/srv/\U0001f40d.py", 1),
        ("__init__", "<string>", 5),
        ("produce", "<string>", 6),
        ("café", "<string>", 7),
        ("handle", "<string>", 8),
        ("job", "<string>", 9),
    ]
    qualified = "__init__" if version == "3.10" else "Cart.__init__"
    assert qualified in [each.name for each in frames]


def test_a_stack_that_is_too_deep_keeps_its_innermost_frames_and_is_marked(named):
    frames, _ = named(load("cpython-deep"), depth=16)
    assert [each.name for each in frames if each.kind is PYTHON] == ["descend"] * 16
    assert frames[-2].kind is PYTHON and frames[-1] == TRUNCATED


def test_frames_whose_code_has_not_come_keep_their_places_and_are_named_again(named):
    case = load("cpython-3.12")
    (early, is_final), (late, _) = named(case, with_records=False), named(case)
    assert early == tuple(UNREAD if each.kind is PYTHON else each for each in late)
    assert not is_final


def test_frames_that_were_read_by_another_versions_layout_are_not_shown(named):
    case = load("cpython-3.12")
    frames, is_final = named(case, minor=13)
    assert [each.name for each in frames] == list(map(case.name_of, case.backtrace)) and is_final


@pytest.mark.parametrize("version", SUPPORTED)
def test_damaged_memory_gives_frames_that_a_profile_can_hold(version, named):
    chance, seen = random.Random(version), set()
    for _ in range(40):
        case = load(f"cpython-{version}-thread")
        chunks = [int(each) for each in case.memory]
        for _ in range(30):
            word = chance.choice([0, chance.getrandbits(64), chance.choice(chunks)])
            case.write(chance.choice(chunks) + 8 * chance.randrange(32), word.to_bytes(8, "little"))
        frames, _ = named(case, depth=64)
        assert len(frames) <= 2 * 64 + 1
        for frame in frames:
            assert frame.name.encode() and len(frame.file.encode()) < 2000
            assert 0 <= frame.line < 2**31
        seen.add(tuple(each for each in frames if each.kind is PYTHON))
    assert len(seen) > 2, "the damage was meant to reach the interpreter's structures"
