"""Real children, which run the generators of tests/support/child_functions.py."""

import os
import signal
import time

import pytest

from fleetprof_agent.process.stat import read_stat
from fleetprof_agent.system import child_memory
from fleetprof_agent.worker.child import spawn
from tests.support import child_functions
from tests.support.waiting import wait_for


@pytest.fixture
def start(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))

    def start(function, *arguments):
        grant = child_memory.reserve(64 << 20, 0, patience_s=0)
        return spawn(f"{child_functions.__name__}:{function.__name__}", arguments, grant)

    yield start
    assert not child_memory.is_in_use()


def test_results_come_while_the_child_runs_and_a_killed_one_has_its_cost(start):
    with start(child_functions.spin_then_hang, 0.2) as child:
        results = child.results()
        assert next(results) == "spun"
        child.kill()
        assert list(results) == []
    assert child.cpu_ns >= 0.2e9
    assert read_stat(child.pid) is None


def test_output_larger_than_a_pipe_is_gathered_and_outlasts_the_child(start):
    items = [os.urandom(1 << 20), None, "last"]
    with start(child_functions.each_of, items) as child:
        wait_for(lambda: child.read(0.1))
    assert list(child.results()) == items


def test_what_came_before_a_crash_is_kept(start):
    with start(child_functions.crash_after, "first", signal.SIGSEGV) as child:
        assert list(child.results()) == ["first"]


def test_a_child_cannot_take_more_than_its_grant(start):
    with start(child_functions.can_allocate, [16 << 20, 64 << 20]) as child:
        assert list(child.results()) == [True, False]


def test_a_paused_child_uses_no_cpu_until_it_is_resumed(start):
    with start(child_functions.spin_then_hang, 0.3) as child:
        child.pause()
        wait_for(lambda: os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG))
        paused_ns = child.cpu_ns
        time.sleep(0.1)
        assert child.cpu_ns - paused_ns < 1e6
        assert child.resume()
        assert next(child.results()) == "spun"
