"""The real worker inspects a real interpreter. What the kernel cannot do is injected."""

import contextlib
import subprocess
from types import SimpleNamespace

import pytest

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.runtimes import probe
from fleetprof_agent.runtimes.interface import Placement, RawFrames
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.unwind.ranges import CodeRanges
from fleetprof_agent.worker.jobs import Outcome
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler
from fleetprof_agent.worker.tasks import BinaryTask
from tests.support.pythons import DEBIANS
from tests.support.waiting import wait_for

KEY = ProcessKey(1, 1, 1, 1)
MINOR = int(DEBIANS.resolve().suffix[1:])
FRAMES = RawFrames(
    [0], [(1, (MINOR << shared.PYTHON_MINOR_SHIFT | shared.RUNTIME_OUTERMOST) << 32)]
)


@pytest.fixture(scope="module")
def scheduler():
    with contextlib.closing(JobScheduler(BinaryCache())) as made:
        yield made


@pytest.fixture(scope="module")
def pid():
    command = [DEBIANS, "-Suc", "print(); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process.pid
        process.kill()


@pytest.fixture
def image(scheduler, pid):
    return read_process(pid, scheduler.binaries)


@pytest.fixture
def new_runtime(scheduler, monkeypatch):
    """CPython, on a kernel that refuses its maps."""

    def refuse(*_):
        raise ProblemError("ProgramRefused", "The kernel said no.")

    monkeypatch.setattr(probe, "_create_maps", refuse)
    with contextlib.closing(Runtimes(scheduler, Meter(lambda: (0, 0)))) as runtimes:

        def new_runtime(without_btf):
            programs = SimpleNamespace(without_btf=without_btf)
            runtimes.attach(programs, CodeRanges(programs))
            return runtimes.by_name["cpython"]

        yield new_runtime


def test_without_btf_nothing_is_loaded_and_the_reason_says_so(image, new_runtime):
    python = new_runtime(without_btf="it is missing")
    python.note_process(KEY, image)
    assert wait_for(lambda: python.problem_of(image), 120).reason == "PythonNeedsBTF"
    assert not python.probe.failure


def test_programs_that_do_not_load_give_the_cause(image, new_runtime):
    python = new_runtime(without_btf="")
    python.note_process(KEY, image)
    reason, message = wait_for(lambda: python.problem_of(image), 120)
    assert reason == "PythonNotLoaded"
    assert message.startswith(str(DEBIANS.resolve()))
    assert message.endswith("The kernel said no.")


def test_an_inspection_that_failed_is_tried_again(scheduler, image, new_runtime, monkeypatch):
    def fail(_binary, _kind, done, _image):
        done(Outcome(None, "the worker was killed", is_final=False))
        return True

    python = new_runtime(without_btf="it is missing")
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "request", fail)
        python.note_process(KEY, image)
    assert python.interpreter_of(image) is None
    assert python.new_namer().place(image, [], True, FRAMES) == Placement({}, is_final=False)
    assert python.problem_of(image).reason == "PythonNotInspected"
    python.review(is_sampling=True)
    assert wait_for(lambda: python.interpreter_of(image), 120).build.loop
    placement = python.new_namer().place(image, [], True, FRAMES)
    assert placement.runs and placement.is_final
    assert python.problem_of(image).reason == "PythonNeedsBTF"


def test_frames_are_kept_where_the_file_is_gone(scheduler, image, new_runtime, monkeypatch):
    python, pending = new_runtime(without_btf="it is missing"), Pending(scheduler.awaited)
    monkeypatch.setattr(BinaryTask, "job", lambda _: None)
    python.note_process(KEY, image)
    namer = python.new_namer()
    namer.prepare(image, pending)
    wait_for(pending.advance, 120)
    assert namer.place(image, [], True, FRAMES).runs
