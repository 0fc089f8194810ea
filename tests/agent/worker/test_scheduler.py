import errno
import mmap
import os
import queue
import random
import stat
import threading

import pytest

from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.process.symbol_table import SymbolTable, pack
from fleetprof_agent.worker import disk
from fleetprof_agent.worker.disk import DiskCache
from fleetprof_agent.worker.messages import Answer, Status, parse_answer
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.agent.symbols.test_elf import corrupt
from tests.support.job_kinds import job_kind
from tests.support.puppet import descriptors_under

TAIL = job_kind("tail")
# Longer than the beginning that an entry is found by.
BODY = bytes(1 << 17)


class Bench:
    """Files that this process maps as code, and a scheduler that can be restarted."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        self._maps, self.scheduler = [], None
        self.restart()

    def restart(self, max_bytes=1 << 20):
        if self.scheduler:
            self.scheduler.close()
        self.scheduler = JobScheduler(BinaryCache(), disk=DiskCache(self.cache, max_bytes))

    def map(self, content):
        path = self.folder / f"mapped{len(self._maps)}"
        path.write_bytes(content)
        with path.open("rb") as file:
            self._maps.append(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_EXEC))
        image = read_process(os.getpid(), self.scheduler.binaries)
        return next(m.binary for m in image.mappings if m.binary.path == str(path)), image

    def make(self, content, wanted=TAIL):
        outcomes = queue.SimpleQueue()
        binary, image = self.map(content)
        assert self.scheduler.request(binary, wanted, outcomes.put, image)
        return outcomes.get(timeout=120)

    def close(self):
        self.scheduler.close()
        for each in self._maps:
            each.close()


@pytest.fixture
def bench(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    bench = Bench(tmp_path)
    yield bench
    bench.close()


def test_a_copy_and_a_restart_need_no_second_build_but_a_new_version_does(bench):
    assert bench.make(BODY + b"original")[:5:4] == (b"original", False)
    assert bench.make(BODY + b"original")[:5:4] == (b"original", True)
    bench.restart()
    assert bench.make(BODY + b"original")[:5:4] == (b"original", True)
    assert not bench.make(BODY + b"original", TAIL._replace(version=2)).was_cached
    modes = {stat.S_IMODE(each.stat().st_mode) for each in bench.cache.iterdir()}
    assert (stat.S_IMODE(bench.cache.stat().st_mode), modes) == (0o700, {0o600})


def test_a_forgery_that_begins_like_the_original_poisons_nothing(bench):
    assert bench.make(BODY + b"a forger").content == b"a forger"
    assert bench.make(BODY + b"original")[:5:4] == (b"original", False)
    assert len(list(bench.cache.iterdir())) == 1, "the two were meant to compete for one entry"


@pytest.mark.parametrize("damage", [lambda e: e[:-1] + b"?", lambda e: e[:40], lambda e: b"x" + e])
def test_a_damaged_entry_is_built_again(bench, damage):
    bench.make(BODY + b"original")
    (entry,) = bench.cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert bench.make(BODY + b"original")[:5:4] == (b"original", False)
    assert bench.make(BODY + b"original").was_cached


def test_a_corrupt_answer_or_entry_is_refused_or_bounded(bench):
    bench.make(BODY + b"original")
    (path,), generator = bench.cache.iterdir(), random.Random(6)
    entry, answer = path.read_bytes(), b"".join(Answer(Status.BUILT, "why", b"content").parts())
    refused = 0
    for _ in range(1000):
        damaged = corrupt(entry, [(0, len(entry))], generator)
        assert disk.decode_entry(damaged) is None or damaged == entry
        try:
            damaged = corrupt(answer, [(0, len(answer))], generator)
            assert damaged.endswith(parse_answer(bytearray(damaged)).content)
        except ValueError:
            refused += 1
    assert 0 < refused < 1000


def test_the_cache_keeps_within_its_cap_what_was_used_last(bench):
    bench.restart(max_bytes=5 * 4096)
    bench.make(b"favourite")
    (bench.cache / "not ours").touch()
    for number in range(8):
        for entry in bench.cache.iterdir():  # File times are too coarse for this pace.
            os.utime(entry, (0, entry.stat().st_mtime - 1))
        assert bench.make(b"favourite").was_cached
        bench.make(b"%8d" % number)
        assert sum(each.stat().st_blocks * 512 for each in bench.cache.iterdir()) <= 5 * 4096
    bench.restart(max_bytes=0)
    assert not bench.make(b"favourite").was_cached
    assert os.listdir(bench.cache) == ["not ours"]


def test_a_full_disk_costs_only_the_cache(bench, monkeypatch, caplog):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(disk, "write_privately", no_space)
        assert [bench.make(b"original")[:5:4] for _ in range(2)] == [(b"original", False)] * 2
    assert caplog.messages == ["cannot cache tables"]
    assert [bench.make(b"original").was_cached for _ in range(2)] == [False, True]


def test_a_folder_that_others_can_write_to_is_not_trusted(bench):
    bench.make(b"original")
    bench.cache.chmod(0o777)
    assert bench.make(b"original")[:5:4] == (b"original", False)


def test_each_way_to_fail_is_told_and_harms_no_later_job(bench):
    for wanted, words, is_final in [
        (job_kind("refuse"), "not to my taste", True),
        (job_kind("fail"), "KeyError(7)", True),
        (job_kind("hoard"), "512 MB", True),
        (job_kind("tail", max_bytes=4), "larger than", True),
        (job_kind("crash"), "killed", False),
        (job_kind("absent"), "worker failed", False),
    ]:
        outcome = bench.make(b"original", wanted)
        assert (outcome.content, outcome.is_final) == (None, is_final)
        assert words in outcome.problem
    user = bench.make(b"original", job_kind("user")).content
    assert int(user) == (os.getuid() or 65534)


def test_what_failed_is_not_tried_again_at_once(bench):
    outcomes = queue.SimpleQueue()
    binary, _ = bench.map(b"original")
    assert bench.scheduler.request(binary, job_kind("crash"), outcomes.put)
    outcomes.get(timeout=120)
    assert not bench.scheduler.request(binary, job_kind("crash"), outcomes.put)


def test_urgent_jobs_go_first_and_the_file_stays_open_for_all(bench):
    scheduler, order = bench.scheduler, queue.SimpleQueue()
    is_busy, may_go_on = threading.Event(), threading.Event()
    binary, _ = bench.map(b"original")
    scheduler.request(binary, TAIL, lambda _: (is_busy.set(), may_go_on.wait(120)))
    assert is_busy.wait(120)
    for name in ("first", "second", "urgent"):
        wanted = TAIL._replace(name=name, urgent=name == "urgent")
        assert scheduler.request(binary, wanted, lambda got, n=name: order.put((n, got.content)))
    scheduler.binaries.store(binary.identity, SymbolTable(pack([], b"")))
    may_go_on.set()
    found = [order.get(timeout=120) for _ in range(3)]
    assert found == [(name, b"original") for name in ("urgent", "first", "second")]
    assert binary.descriptor is None


def test_a_file_that_was_let_go_is_opened_again_through_its_process(bench):
    outcomes = queue.SimpleQueue()
    binary, image = bench.map(b"original")
    bench.scheduler.binaries.store(binary.identity, SymbolTable(pack([], b"")))
    held_by_mmap = descriptors_under(binary.path)
    for process, content in ((None, None), (image, b"original")):
        assert bench.scheduler.request(binary, TAIL, outcomes.put, process)
        assert outcomes.get(timeout=120).content == content
    assert descriptors_under(binary.path) == held_by_mmap
