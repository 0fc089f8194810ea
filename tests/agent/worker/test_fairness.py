"""Whose job the real worker does next, and at what pace."""

import contextlib
import math
import os
import subprocess
import time
from collections import Counter

import pytest

from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.files import Identity
from fleetprof_agent.process.symbol_table import SymbolTable, pack
from fleetprof_agent.system.pacing import Pace
from fleetprof_agent.worker import client
from fleetprof_agent.worker.child import process_cpu_ns
from fleetprof_agent.worker.scheduler import LIGHT_USE_S, RESERVE_S, Delay
from tests.agent.symbols.test_bounds import workers
from tests.support.controllers import cgroup_under, set_first
from tests.support.preparing import LARGE, Asker
from tests.support.waiting import wait_for


class Allowance(Pace):
    """Gives only what the test does."""

    def __init__(self, left_s=math.inf):
        super().__init__()
        self.left_s, self.charged_s = left_s, Counter()

    def charge(self, cpu_s, now, policies=()):
        self.left_s -= cpu_s
        self.charged_s.update(dict.fromkeys(policies, cpu_s))

    def next_start(self, policies=(), reserve_s=0.0):
        return 0 if self.left_s > reserve_s else math.inf


@pytest.fixture
def pace():
    return Allowance()


@pytest.fixture
def asker(tmp_path, pace, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    with Asker(tmp_path, pace) as made:
        made.ask("warm-up", "spin", 0)
        made.next_done()
        yield made


@contextlib.contextmanager
def saturated(worker, spinners):
    """Puts the worker on one CPU with so many others, and gives their CPU time so far."""
    cpu = {min(os.sched_getaffinity(0))}
    with contextlib.ExitStack() as stack:
        others = []
        for _ in range(spinners):
            others.append(
                stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            )
            stack.callback(others[-1].kill)
            os.sched_setaffinity(others[-1].pid, cpu)
        os.sched_setaffinity(worker, cpu)
        yield [each.pid for each in others]


def test_a_small_job_waits_neither_for_a_long_one_nor_for_its_debt(asker, pace):
    pace.left_s = RESERVE_S + LIGHT_USE_S + 0.2
    for number in range(5):
        asker.ask(f"huge{number}", "spin", 15, "hog", LARGE)
    wait_for(lambda: asker.scheduler.delay_of("hog") is Delay.NODE_PACE, 120)
    spent_ns = asker.scheduler.worker_cpu_ns
    time.sleep(0.3)
    assert asker.scheduler.worker_cpu_ns - spent_ns < 20e6, "the job was to be paused"

    asker.ask("small", "spin", 0.1, "victim")
    name, outcome = asker.next_done()
    assert (name, outcome.content) == ("small", b"spun")
    wait_for(lambda: pace.charged_s["victim"] >= 0.1)
    assert pace.charged_s["victim"] < 0.5 < LIGHT_USE_S < pace.charged_s["hog"] < 2
    assert asker.scheduler.delay_of("victim") is Delay.NONE


def test_namespaces_take_equal_turns_however_many_files_they_bring(asker, pace):
    pace.left_s = 0
    for number in range(20):
        asker.ask(f"hog{number}", "spin", 0.1, "hog", LARGE)
    asker.ask("victim", "spin", 0.5, "victim", LARGE)
    pace.left_s, names = math.inf, []
    while "victim" not in names:
        names.append(asker.next_done()[0])
    assert 2 <= names.index("victim") <= 8


def test_within_a_namespace_the_file_with_most_samples_waiting_goes_first(asker, pace):
    pace.left_s = 0
    files = {name: asker.ask(name, "spin", 0, "hog", LARGE) for name in ("cold", "warm", "hot")}
    for name, samples in (("warm", 10), ("hot", 1000)):
        asker.scheduler.want(files[name], asker.image_in("hog"), samples)
    pace.left_s = math.inf
    assert [asker.next_done()[0] for _ in files] == ["hot", "warm", "cold"]


def test_a_file_that_another_namespace_asked_for_first_is_read_on_either_turn(asker, pace):
    pace.left_s = 0
    files = [asker.ask(f"file{n}", "spin", 0.1, "hog", LARGE) for n in range(10)]
    asker.scheduler.want(files[-1], asker.image_in("victim"))
    pace.left_s = math.inf
    assert "file9" in [asker.next_done()[0] for _ in range(2)]


def test_the_worker_gets_its_share_of_a_saturated_cpu(asker):
    (worker,) = workers()
    with saturated(worker, spinners=3) as others:
        asker.ask("file", "spin", 0.3)
        assert asker.next_done()[1].content == b"spun"
        each_s = sum(map(process_cpu_ns, others)) / 1e9 / len(others)
    assert each_s < 3 * 0.3, "at nice 10, each of them gets nine times what the worker does"


@pytest.mark.root
def test_waiting_for_a_cpu_under_a_pods_small_weight_is_not_taken_for_a_hang(asker, monkeypatch):
    (worker,) = workers()
    with cgroup_under("cpu") as pod, saturated(worker, spinners=1):
        set_first(pod, {"cpu.weight": 1, "cpu.shares": 25})  # A request of 25m.
        (pod / "cgroup.procs").write_text(str(worker))
        monkeypatch.setattr(client, "MAX_STALL_S", 0.11)
        asker.ask("file", "spin", 0.02)
        assert asker.next_done()[1][:2] == (b"spun", "")


def test_a_namespaces_many_tables_push_out_only_its_own():
    def table(number, functions):
        return SymbolTable(pack([(at, 1, b"f") for at in range(functions)], bytes([number])))

    cache = BinaryCache(max_bytes=100_000)
    keys = [Identity(1, inode, 0, 0, 0) for inode in range(61)]
    cache.store(keys[0], table(0, 10), "victim")
    for number in range(1, 61):
        cache.store(keys[number], table(number, 1000), "hog")
    assert cache.table_bytes <= 100_000
    assert [cache.table(keys[at]) is not None for at in (0, 1, 60)] == [True, False, True]
