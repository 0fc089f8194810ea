"""Each real interpreter runs the same workload, all under one engine and three policies."""

import os
import signal
import time
from collections import Counter, defaultdict

import pytest

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, FrameKind
from tests.support import pythons
from tests.support.engine import LiveEngine, counts_of, names, spec
from tests.support.pythons import SNAKE, functions, line_of, python_frames, share, where
from tests.support.unwinding import bearable
from tests.support.workloads import Workloads
from tools.pythons import SUPPORTED

pytestmark = [pytest.mark.bpf, pytest.mark.shares]

SAMPLES, TO_WARM_UP = 1200, 200
LOOP = "_PyEval_EvalFrameDefault"
CONTAINER = ["unshare", "--pid", "--mount-proc", "--kill-child"]
BUILDS = {
    **{version: lambda version=version: [pythons.python(version)] for version in SUPPORTED},
    "debian": lambda: [pythons.DEBIANS],
    "shared-and-stripped": lambda: pythons.embedding("3.13"),
    "renamed-in-a-container": lambda: [
        *CONTAINER,
        *pythons.at_home("3.12", pythons.stripped(pythons.python("3.12"), "app")),
    ],
}
DEPTHS = {"deepest": 512, "usual": 128, "by-frame-pointer": 16}


def _interpreter_in(workloads, cgroup):
    """The youngest process there, once it has started its threads."""
    pids = (workloads.tree.folder(workloads.path(cgroup)) / "cgroup.procs").read_text().split()
    return next((int(pid) for pid in pids if len(os.listdir(f"/proc/{pid}/task")) > 43), None)


def _run(engine, pid, ticks):
    """Lets a process run for that many more ticks. One at a time, or the worker would starve."""

    def used_s():
        return time.clock_gettime(~pid << 3 | 2)

    goal_s = used_s() + ticks / bearable()
    os.kill(pid, signal.SIGCONT)
    engine.wait(lambda: used_s() >= goal_s, "the workload")
    os.kill(pid, signal.SIGSTOP)


@pytest.fixture(scope="module")
def profiles():
    """By policy and build, from when all tables were loaded."""
    commands = {build: command() for build, command in BUILDS.items()}
    specs = {name: spec(bearable(), depth, all=True) for name, depth in DEPTHS.items()}
    specs["by-frame-pointer"]["sampling"]["unwind"] = "FramePointer"
    with Workloads() as workloads, LiveEngine(workloads.root) as engine:
        engine.apply(**specs)
        pids = {}
        for build, command in commands.items():
            workloads.hold(build, *command, SNAKE, "shapes").go()
            pid = engine.wait(lambda build=build: _interpreter_in(workloads, build), build)
            pids[pid] = build
            _run(engine, pid, TO_WARM_UP)
        for pid in pids:
            _run(engine, pid, TO_WARM_UP)
        pythons.wait_for_preparation(engine)
        since_ns = time.time_ns()
        engine.apply(**specs)  # An edit ends the intervals under way.
        for pid in pids:
            _run(engine, pid, SAMPLES)
    found = defaultdict(Counter)
    for policy in DEPTHS:
        for stack, count in counts_of(engine.profiles[policy], since_ns).items():
            found[policy, pids.get(stack.pid)][stack] = count
    return found


@pytest.fixture(params=BUILDS)
def build(request):
    return request.param


@pytest.fixture
def counts(profiles, build):
    return profiles["usual", build]


def spinning_in(counts, function):
    found = where(counts, lambda s: functions(s)[:1] == ["spin"] and function in functions(s))
    assert found, f"no sample of spin under {function}"
    return found


def callers(stack):
    """Their names and lines, in the workload's own file."""
    frames = zip(functions(stack), python_frames(stack), strict=True)
    return [(name, frame.line) for name, frame in frames if frame.file == str(SNAKE)][1:]


def calls(*names):
    return [(name, line_of(f"{name}'s call")) for name in names]


ROOT = [*calls("shapes"), ("<module>", line_of("the module's call"))]


def test_nearly_every_sample_has_python_frames_and_all_have_names(counts):
    assert share(counts, python_frames) > 0.99
    assert share(counts, lambda s: all(frame.is_named for frame in python_frames(s))) > 0.999


def test_frames_have_their_function_file_and_line(counts, build):
    stacks = spinning_in(counts, "price")
    for stack in stacks:
        assert callers(stack) == [*calls("price", "checkout", "plain"), *ROOT]
        qualified = "price" if build == "3.10" else "Shop.checkout.<locals>.price"
        assert python_frames(stack)[1].name == qualified
    in_loop = (line_of("spin's loop"), line_of("spin's body"))
    assert share(stacks, lambda stack: python_frames(stack)[0].line in in_loop) > 0.95


def test_a_constructor_has_no_frame_that_a_traceback_lacks(counts):
    for stack in spinning_in(counts, "__init__"):
        assert functions(stack) == ["spin", "__init__", "plain", "shapes", "<module>"]


def test_generators_and_coroutines_are_below_what_resumed_them(counts):
    for stack in spinning_in(counts, "produce"):
        assert callers(stack) == [*calls("produce", "relay", "generators"), *ROOT]
    for stack in spinning_in(counts, "fetch"):
        assert callers(stack)[:2] == calls("fetch", "handle")
        assert functions(stack)[3:6] == ["_run", "_run_once", "run_forever"]


def test_native_frames_lie_between_a_callback_and_its_caller(counts, build):
    stacks = spinning_in(counts, "through_c")
    for stack in stacks:
        assert callers(stack) == [*calls("key", "through_c"), *ROOT]

    def is_interleaved(stack):
        frames = names(stack)
        between = frames[frames.index("key") + 1 : frames.index("through_c")]
        has_symbols = build in SUPPORTED
        return any("sort" in name for name in between) if has_symbols else bool(between)

    assert share(stacks, is_interleaved) > 0.95


def test_python_frames_take_the_place_of_the_loop_and_reach_the_entry(counts):
    stacks = where(counts, lambda stack: len(python_frames(stack)) < 20)
    assert share(stacks, lambda stack: stack.frames[-1].kind is FrameKind.NATIVE) > 0.99
    assert share(stacks, lambda stack: any(LOOP in name for name in names(stack))) < 0.01


@pytest.mark.parametrize("job", ["hashing", "reading", "side_job"])
def test_each_thread_has_its_own_frames_with_or_without_the_gil(counts, job):
    stacks = where(counts, lambda stack: job in functions(stack))
    for stack in stacks:
        assert functions(stack)[-4:] == [job, "run", "_bootstrap_inner", "_bootstrap"]
    evidence = {
        "hashing": lambda frame: "libcrypto" in frame.binary,
        "reading": lambda frame: frame.kind is FrameKind.KERNEL and "random" in frame.name,
        "side_job": lambda frame: frame.line == line_of("side_job's call") and frame.name == job,
    }[job]
    doing_it = where(counts, lambda stack: any(map(evidence, stack.frames)))
    assert doing_it
    for stack in doing_it:
        assert calls(job)[0] in [(frame.name, frame.line) for frame in python_frames(stack)]


def test_recursion_is_whole_within_the_depth_and_marked_beyond_it(profiles, build):
    for stack in spinning_in(profiles["usual", build], "shallow"):
        assert functions(stack) == ["spin", *["descend"] * 101, "shallow", "shapes", "<module>"]
    for policy, depth in DEPTHS.items():
        stacks = spinning_in(profiles[policy, build], "descend")
        cut = where(stacks, lambda stack: "shallow" not in functions(stack))
        assert cut
        for stack in cut:
            assert functions(stack) == ["spin", *["descend"] * (min(depth, 511) - 1)]
            assert stack.frames[-1] == TRUNCATED


def test_python_frames_are_whole_where_the_native_stack_is_not(profiles, build):
    for stack in spinning_in(profiles["deepest", build], "bounce"):
        assert functions(stack) == ["spin", *["bounce"] * 301, "deep_through_c", *dict(ROOT)]
        assert stack.frames[-1] in (TRUNCATED, INCOMPLETE)
    for stack in spinning_in(profiles["by-frame-pointer", build], "through_c"):
        assert callers(stack) == [*calls("key", "through_c"), *ROOT]


def test_names_of_any_width_and_length_stay_text(counts):
    seen = {python_frames(stack)[1].function for stack in spinning_in(counts, "texts")}
    assert {(frame.name, frame.file) for frame in seen} == {
        ("café", "/srv/crème.py"),
        ("計算", "/srv/数据.py"),
        ("\U00020000", "/srv/\U0001f40d\\udcff.py"),
        ("..." + ("long_" * 100 + "name")[-256:], "..." + ("/deep" * 100 + "/end.py")[-256:]),
    }


def test_code_at_a_reused_address_has_its_own_name(counts):
    numbers = set()
    for stack in spinning_in(counts, "reuse"):
        made, caller = python_frames(stack)[1:3]
        number = caller.file.removeprefix("caller_")
        assert (made.name, made.file) == (f"made_{number}", f"file_{number}")
        numbers.add(number)
    assert len(numbers) > 4
