"""The real worker inspects a real interpreter. What the kernel cannot do is injected."""

import contextlib
import subprocess

import pytest

from fleetprof_agent.process.mappings import BinaryCache, read_process
from fleetprof_agent.runtimes.cpython import probe
from fleetprof_agent.runtimes.cpython.finder import Interpreters
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.worker.jobs import Outcome
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.support.pythons import DEBIANS
from tests.support.waiting import wait_for

KEY = probe.ProcessKey(1, 1, 1, 1)


@pytest.fixture(scope="module")
def scheduler():
    with contextlib.closing(JobScheduler(BinaryCache())) as made:
        yield made


@pytest.fixture(scope="module")
def image(scheduler):
    command = [DEBIANS, "-Suc", "print(); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield read_process(process.pid, scheduler.binaries)
        process.kill()


@pytest.fixture
def refused(monkeypatch):
    """A probe whose maps the kernel refuses."""

    def refuse(_at_end):
        raise ProblemError("ProgramRefused", "The kernel said no.")

    monkeypatch.setattr(probe, "_create_maps", refuse)
    with contextlib.closing(probe.Probe(None, Meter(lambda: (0, 0)))) as made:
        yield made


def test_without_btf_nothing_is_loaded_and_the_reason_says_so(scheduler, image, refused):
    interpreters = Interpreters(scheduler, refused, without_btf="it is missing")
    interpreters.note(KEY, image)
    assert wait_for(lambda: interpreters.problem_of(image), 120).reason == "PythonNeedsBTF"
    assert not refused.failure


def test_programs_that_do_not_load_give_the_cause(scheduler, image, refused):
    interpreters = Interpreters(scheduler, refused, without_btf="")
    interpreters.note(KEY, image)
    reason, message = wait_for(lambda: interpreters.problem_of(image), 120)
    assert reason == "PythonNotLoaded"
    assert message.startswith(str(DEBIANS.resolve()))
    assert message.endswith("The kernel said no.")


def test_an_inspection_that_failed_is_tried_again(scheduler, image, refused, monkeypatch):
    def fail(_binary, _kind, done, _image):
        done(Outcome(None, "the worker was killed", is_final=False))
        return True

    interpreters = Interpreters(scheduler, refused, without_btf="it is missing")
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "request", fail)
        interpreters.note(KEY, image)
    assert interpreters.interpreter_of(image) is None
    interpreters.review(is_sampling=True)
    assert wait_for(lambda: interpreters.interpreter_of(image), 120).build.loop
