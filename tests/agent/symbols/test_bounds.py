"""Descriptors, memory, CPU time and privileges."""

import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from fleetprof.profiles.model import Frame
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.symbols.frame_cache import FrameCache
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.system.pacing import Pace
from fleetprof_agent.worker import scheduler
from fleetprof_agent.worker.client import WorkerClient
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.support.puppet import compile_library, descriptors_under
from tests.support.waiting import wait_for


def workers():
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            parent = int((process / "stat").read_bytes().rpartition(b") ")[2].split()[1])
            if (
                parent == os.getpid()
                and b"worker.fork_server" in (process / "cmdline").read_bytes()
            ):
                found.append(int(process.name))
        except OSError:
            continue
    return found


@pytest.fixture
def subject_of(app, start, binaries):
    """Starts a new copy of the program, and gives its image and the address of `subject`."""

    def subject_of(name):
        puppet = start(shutil.copy(app, app.with_name(name)))
        return read_process(puppet.pid, binaries), puppet.address("subject")

    return subject_of


def test_a_descriptor_closes_with_its_last_image(app, start, binaries, tmp_path):
    images = [read_process(start(app).pid, binaries) for _ in range(2)]
    assert descriptors_under(tmp_path) == [str(app)]
    images.pop()
    assert descriptors_under(tmp_path) == [str(app)]
    images.pop()
    assert descriptors_under(tmp_path) == []


def test_a_descriptor_closes_once_its_table_is_built(app, start, binaries, frame_at, tmp_path):
    puppet = start(app)
    image = read_process(puppet.pid, binaries)
    assert frame_at(image, puppet.address("subject")).name == "subject"
    assert descriptors_under(tmp_path) == []
    later = read_process(start(app).pid, binaries)
    assert later.mappings
    assert descriptors_under(tmp_path) == []


def test_a_command_that_runs_again_is_read_once(app, start, binaries, frame_at, monkeypatch):
    for _ in range(3):
        puppet = start(app)
        frame = frame_at(read_process(puppet.pid, binaries), puppet.address("subject"))
        assert frame.name == "subject"
        puppet.end()
        monkeypatch.setattr(WorkerClient, "start", None)  # Any further build would fail.


def test_descriptors_and_tables_stay_flat_as_binaries_come_and_go(app, start, binaries, frame_at):
    gc.collect()  # Earlier tests' garbage holds files, and their threads open and close sockets.
    usage = set()
    for number in range(40):
        path = shutil.copy(app, app.with_name(f"copy{number}"))
        puppet = start(path)
        frame = frame_at(read_process(puppet.pid, binaries), puppet.address("subject"))
        assert frame.name == "subject"
        puppet.end()
        path.unlink()
        usage.add((len(descriptors_under("/")), len(binaries._holding), binaries.table_bytes))
    assert len(usage) == 1


@pytest.mark.parametrize("binaries", [BinaryCache(max_descriptors=4)])
def test_a_file_pushed_out_by_the_descriptor_limit_is_opened_again(subject_of, frame_at, tmp_path):
    subjects = [subject_of(f"copy{number}") for number in range(10)]
    assert 1 <= len(descriptors_under(tmp_path)) <= 4
    assert {frame_at(*subject).name for subject in subjects} == {"subject"}


@pytest.mark.parametrize("binaries", [BinaryCache(max_bytes=1000)])
def test_a_table_pushed_out_by_the_memory_limit_is_built_again(
    app, start, binaries, symbolizer, frame_at, tmp_path
):
    puppet, functions = start(app), []
    for letter in "abc":
        source = "".join(f"void {letter}{number}(void) {{}}" for number in range(30))
        puppet.ask("load", compile_library(tmp_path / f"{letter}.so", source))
        functions += [(f"{letter}{n}", puppet.address("symbol", f"{letter}{n}")) for n in (0, 1)]
    image = read_process(puppet.pid, binaries)
    for name, address in functions[::2] + functions[1::2]:
        assert frame_at(image, address).name == name
        assert binaries.table_bytes <= 1000
    assert "SymbolCacheFull" in dict(symbolizer.problems())


def test_the_frame_cache_is_bounded_and_keeps_what_is_in_use():
    cache = FrameCache(max_bytes=100_000)
    cache.put((0, 0), Frame("hot"))
    for number in range(10_000):
        cache.put((1, number), Frame("x" * 1000))
        assert cache.get((0, 0)) == Frame("hot")
        assert len(cache._young) + len(cache._old) <= 100


def test_the_pace_allows_a_burst_and_then_its_share():
    pace, now, spent_s = Pace(share=0.05, burst_s=10), 0.0, 0.0
    while now < 3600:
        now = max(now, pace.next_start()) + 1
        pace.charge(1, now)
        spent_s += 1
        if spent_s <= 10:
            assert now == spent_s
    assert spent_s == pytest.approx(10 + 0.05 * 3600, abs=2)


def test_at_the_cap_tables_wait_and_the_status_says_so(subject_of, binaries, tmp_path):
    pace = Pace(share=1e-6, burst_s=600)
    symbolizer = Symbolizer(JobScheduler(binaries, pace))
    try:
        (first, one), (second, other) = subject_of("first"), subject_of("second")
        wait_for(symbolizer.prepare([(first, [], [one])]).advance, 120)
        pace.charge(600, time.monotonic())
        assert not symbolizer.prepare([(second, [], [other])]).advance()
        waiting = second.mapping_at(other).binary
        wait_for(lambda: symbolizer.why_unnamed(waiting, "").reason == "SymbolsDelayed")  # noqa: F821
        assert symbolizer.name(second, [], [other], False, True)[0].name.startswith("second+0x")
        del second, waiting
        assert descriptors_under(tmp_path) == []
    finally:
        symbolizer.close()
    assert workers() == []


def test_the_worker_leaves_when_idle_and_comes_back(subject_of, frame_at, monkeypatch):
    monkeypatch.setattr(scheduler, "IDLE_S", 0.05)
    for name in ("first", "second"):
        assert frame_at(*subject_of(name)).name == "subject"
        wait_for(lambda: not workers())
        wait_for(lambda: "preparation" not in [thread.name for thread in threading.enumerate()])


def test_a_worker_that_was_killed_is_replaced(subject_of, frame_at):
    assert frame_at(*subject_of("first")).name == "subject"
    (worker,) = workers()
    os.kill(worker, signal.SIGKILL)
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    assert frame_at(*subject_of("second")).name == "subject"


def test_a_worker_that_cannot_start_is_reported(subject_of, why_unnamed, frame_at, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    subject = subject_of("first")
    assert frame_at(*subject).name.startswith("first+0x")
    assert "worker failed" in why_unnamed(*subject).message


def test_worker_time_is_what_the_kernel_charged(subject_of, symbolizer, frame_at):
    def children_ns():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (usage.ru_utime + usage.ru_stime) * 1e9

    subjects = [subject_of(f"copy{number}") for number in range(20)]
    before_ns = children_ns()
    for subject in subjects:
        frame_at(*subject)
    while_running_ns = symbolizer.scheduler.worker_cpu_ns
    symbolizer.close()
    assert while_running_ns <= symbolizer.scheduler.worker_cpu_ns < symbolizer.scheduler.cpu_ns
    assert while_running_ns == pytest.approx(children_ns() - before_ns, rel=0.1)


def test_a_confined_parser_has_no_privileges_and_bounded_memory(root):
    script = """
import os, socket
from fleetprof_agent.system.confinement import confine, limit_memory
status = open("/proc/self/status")
limit_memory(512 << 20)
confine()
print(status.read())
attempts = {"open": lambda: open(os.devnull), "socket": socket.socket, "fork": os.fork,
            "setuid": lambda: os.setuid(0), "allocate": lambda: bytes(600 << 20)}
for name, attempt in attempts.items():
    try:
        attempt()
    except (OSError, MemoryError):
        print(f"{name}:\\trefused")
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    facts = dict(line.split(":\t", 1) for line in output.splitlines() if ":\t" in line)
    assert set(facts["Uid"].split()) == set(facts["Gid"].split()) == {"65534"}
    assert (int(facts["CapPrm"], 16), facts["NoNewPrivs"]) == (0, "1")
    assert {facts[name] for name in ("open", "socket", "fork", "setuid", "allocate")} == {"refused"}


def test_the_agent_does_not_import_the_elf_parser():
    script = (
        "import sys, fleetprof_agent.symbols.symbolizer, fleetprof_agent.runtimes as runtimes\n"
        "list(runtimes.modules_named('runtime')); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "fleetprof_agent.worker.client" in modules
    assert "elftools" not in modules
