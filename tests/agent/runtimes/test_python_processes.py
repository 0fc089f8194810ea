"""Interpreters that come, go, fork, exec, lie, or cannot be read."""

import contextlib
import signal
import subprocess
from collections import Counter

import pytest

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED
from tests.support import pythons
from tests.support.engine import LiveEngine, by_pid, names, spec, tally
from tests.support.pythons import SNAKE, functions, gather, python, python_frames, share, where
from tests.support.unwinding import bearable
from tests.support.workloads import Workloads, built
from tools import host

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


class Scene:
    def __init__(self, workloads, engine, stack):
        self.workloads, self.engine, self._stack = workloads, engine, stack

    def start(self, *command):
        workload = self.workloads.hold("app", *command).go()
        self._stack.callback(workload.kill)
        return workload

    def read(self, version, *arguments, before=()):
        """Starts the workload, and waits until a profile has frames of its own."""
        workload = self.start(*before, python(version), SNAKE, *arguments)
        self.engine.wait(lambda: workload.pid in self.pids_in(arguments[0]), "Python frames")
        return workload

    def pids_in(self, function):
        return {stack.pid for stack in self.engine.counts("all") if function in functions(stack)}

    def gather(self, samples=100):
        return gather(self.engine, "all", samples)

    def wait_for_status(self, reason, words):
        def is_reported():
            culprits = self.engine.report("all").measurement.quality.culprits
            return any(each.reason == reason and words in each.message for each in culprits)

        self.engine.wait(is_reported, f"{reason}: {words}")


@pytest.fixture(scope="module")
def running():
    with Workloads() as workloads, LiveEngine(workloads.root) as engine:
        workloads.cgroup("app")
        engine.apply(all=spec(bearable(), all=True))
        yield workloads, engine


@pytest.fixture
def scene(running):
    with contextlib.ExitStack() as stack:
        yield Scene(*running, stack)
        (running[0].tree.folder(running[0].path("app")) / "cgroup.kill").write_text("1")


def test_forked_workers_have_their_own_frames(scene):
    scene.start(python("3.11"), SNAKE, "forks")
    scene.engine.wait(lambda: len(scene.pids_in("worker")) == 2, "two workers")
    counts = scene.gather(300)
    assert len(by_pid(counts)) == 2
    assert share(counts, lambda s: functions(s)[-3:] == ["worker", "forks", "<module>"]) > 0.99


def test_a_process_that_has_exited_is_named(scene, tmp_path):
    workload = scene.read("3.14", "until_told", tmp_path / "now")
    (tmp_path / "now").touch()
    workload.finish()

    def files():
        return {
            frame.file for stack in scene.engine.counts("all") for frame in python_frames(stack)
        }

    scene.engine.wait(lambda: "last.py" in files(), "code that ran only just before the exit")


def test_a_layout_does_not_outlive_an_exec(scene, tmp_path):
    """Without address randomisation, only the count of execs tells the programs apart."""
    same_addresses = ["setarch", "--addr-no-randomize"]
    command = [python("3.13"), SNAKE, "forever"]
    scene.read("3.10", "until_told", tmp_path / "now", *command, before=same_addresses)
    (tmp_path / "now").touch()
    scene.engine.wait(lambda: any("forever" in functions(stack) for stack in scene.gather(10)))
    assert share(scene.gather(), lambda s: functions(s)[-2:] == ["forever", "<module>"]) > 0.99


def test_a_thread_of_c_has_frames_only_while_it_calls_back(scene):
    visitor = built("visitor", "-shared", "-fPIC")
    scene.start("env", f"VISITOR={visitor}", python("3.12"), SNAKE, "visited")
    scene.engine.wait(lambda: any("work_alone" in names(stack) for stack in scene.gather(10)))
    counts = scene.gather(500)
    alone = where(counts, lambda stack: "work_alone" in names(stack))
    assert alone
    assert not where(alone, python_frames)
    assert share(counts - alone, lambda stack: functions(stack) == ["spin"]) > 0.9


def test_a_subinterpreter_has_its_own_frames(scene):
    scene.start(python("3.13"), SNAKE, "subinterpreter")
    scene.engine.wait(lambda: any("inside" in functions(stack) for stack in scene.gather(10)))
    assert set(tally(scene.gather(), lambda s: tuple(functions(s)))) == {("inside", "<module>")}


def test_corrupt_frames_end_a_stack_and_invent_nothing(scene):
    damages = ("cycle", "unmapped", "no-frame", "lengths")
    pids = {scene.read("3.12", "damaged", how).pid: how for how in damages}

    def last_stacks():
        leaves = (["stuck"], ["[python]"])
        stuck = {pids[s.pid]: s for s in scene.gather(50) if functions(s)[:1] in leaves}
        return len(stuck) == len(damages) and stuck

    scene.engine.wait(last_stacks)
    stacks = scene.engine.wait(last_stacks)
    assert functions(stacks["cycle"]) == ["stuck", *["damaged"] * 63]
    assert stacks["cycle"].frames[-1] == TRUNCATED
    for how in ("unmapped", "no-frame"):
        assert functions(stacks[how]) == ["stuck", "damaged"]
        assert stacks[how].frames[-1] == INCOMPLETE
    assert functions(stacks["lengths"]) == ["[python]", "damaged", "<module>"]


@pytest.mark.parametrize(("version", "what"), pythons.UNSUPPORTED.items())
def test_other_versions_and_builds_have_native_frames_and_say_why(scene, version, what):
    workload = scene.start(python(version), SNAKE, "forever")
    words = f"{python(version)} has only native frames: it is {what}"
    scene.wait_for_status("PythonUnsupported", words)

    def own():
        return where(scene.engine.counts("all"), lambda stack: stack.pid == workload.pid)

    scene.engine.wait(lambda: any("_PyEval_EvalFrameDefault" in names(stack) for stack in own()))
    assert not where(own(), python_frames)


@pytest.mark.alone
def test_the_ten_hottest_functions_agree_with_py_spy(scene, tmp_path):
    workload = scene.read("3.12", "weights")
    scene.engine.wait(lambda: any("weight_0" in functions(stack) for stack in scene.gather(10)))
    options = ["--nonblocking", "--rate=997", "--format=raw", "--nolineno"]
    spy = [host.CHECKOUT / ".venv/bin/py-spy", "record", *options, "-o", tmp_path / "spy"]
    with subprocess.Popen([*spy, "--pid", str(workload.pid)], stdout=subprocess.DEVNULL) as process:
        try:
            ours = tally(scene.gather(7000), lambda stack: next(iter(functions(stack)), None))
        finally:
            process.send_signal(signal.SIGINT)
    theirs = Counter()
    for line in (tmp_path / "spy").read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        theirs[stack.rpartition(";")[2].partition(" ")[0]] += int(count)
    assert theirs.total() > 2000
    hottest = {name for counts in (ours, theirs) for name, _ in counts.most_common(10)}
    gaps = {name: ours[name] / ours.total() - theirs[name] / theirs.total() for name in hottest}
    assert max(map(abs, gaps.values())) < 0.03, gaps
