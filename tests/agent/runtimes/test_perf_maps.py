"""Perf maps that the test writes, for a real process with anonymous code and a /tmp of its own."""

import io
import mmap
import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from fleetprof.profiles.model import INCOMPLETE, FrameKind
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.process.symbol_table import SymbolTable
from fleetprof_agent.runtimes.perfmap import parser as perf_map
from fleetprof_agent.runtimes.perfmap import runtime as jit_maps
from fleetprof_agent.runtimes.perfmap.parser import PROGRESS, read_map
from fleetprof_agent.runtimes.perfmap.runtime import JitMap, MapState
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.support.waiting import wait_for

CONTAINER = ("unshare", "--pid", "--kill-child", "--mount", "--propagation", "private")


def perf_maps(symbolizer):
    return symbolizer.generated.by_name["perfmap"]


def noted(pid, symbolizer):
    image = read_process(pid, symbolizer.scheduler.binaries)
    perf_maps(symbolizer).note_process(ProcessKey(pid, 0, 0, 0), image)
    return image


class Guest:
    """PID 1 of its namespace. Its /tmp is `folder`, or else a tmpfs."""

    def __init__(self, start, app, symbolizer, binaries, folder):
        mount = 'mount --bind "$1" /tmp' if folder else "mount -t tmpfs none /tmp"
        script = f'exec 9<"$0" && {mount} && exec /proc/self/fd/9'
        self.puppet = start(*CONTAINER, "sh", "-c", script, app, folder or "")
        outer = self.puppet.pid
        self.pid = int(Path(f"/proc/{outer}/task/{outer}/children").read_text())
        self.map = Path(folder or f"/proc/{self.pid}/root/tmp", "perf-1.map")
        self.code = self.puppet.address("map")
        self._symbolizer, self._binaries = symbolizer, binaries
        self.look()

    def look(self):
        self.image = noted(self.pid, self._symbolizer)

    def line(self, offset, size, name):
        return b"%x %x %s\n" % (self.code + offset, size, name)

    def append(self, text):
        with self.map.open("ab") as file:
            file.write(text)

    def frames(self, *addresses):
        wait_for(self._symbolizer.prepare([(self.image, [], addresses)]).advance, 120)
        return self._symbolizer.name(self.image, [], addresses, False, True)

    def name(self, offset=0):
        (frame,) = self.frames(self.code + offset)
        assert frame.kind is FrameKind.JIT
        assert frame.binary == ("[jit]" if frame.is_named else "[anon]")
        return frame.name if frame.is_named else None

    @property
    def state(self):
        return perf_maps(self._symbolizer).state_of(self.image)

    @property
    def message(self):
        return self._symbolizer.generated.why_unnamed(self.image, "").message

    def end(self):
        self.puppet.end()
        wait_for(lambda: read_process(self.pid, self._binaries) is None)


@pytest.fixture
def symbolizer(binaries):
    scheduler = JobScheduler(binaries)
    symbolizer = Symbolizer(scheduler, Runtimes(scheduler, Meter(lambda: (0, 0))))
    yield symbolizer
    symbolizer.close()


@pytest.fixture
def shared_tmp(tmp_path):
    (tmp_path / "tmp").mkdir()
    return tmp_path / "tmp"


@pytest.fixture
def new_guest(root, start, app, symbolizer, binaries):
    return lambda folder=None: Guest(start, app, symbolizer, binaries, folder)


@pytest.fixture
def guest(new_guest):
    return new_guest()


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_map_is_followed_as_it_appears_grows_and_is_written_anew(on_disk, new_guest, shared_tmp):
    guest = new_guest(shared_tmp if on_disk else None)
    assert (guest.name(), guest.state) == (None, MapState.MISSING)
    assert "/tmp/perf-1.map" in guest.message
    half = guest.line(64, 16, b"second of two")
    guest.append(guest.line(0, 32, b"first") + half[:-8])
    assert [guest.name(each) for each in (0, 31, 32, 64)] == ["first", "first", None, None]
    guest.append(half[-8:] + guest.line(16, 8, b"in its place"))
    assert [guest.name(each) for each in (0, 16, 64)] == [None, "in its place", "second of two"]
    guest.map.write_bytes(guest.line(0, 8, b"anew" * 50))
    assert [guest.name(each) for each in (0, 16, 64)] == ["anew" * 50, None, None]
    assert guest.state is MapState.READ


def test_a_map_that_has_not_changed_is_not_read_again(guest, symbolizer):
    guest.append(guest.line(0, 8, b"first"))
    assert guest.name() == "first"
    symbolizer.close()  # No reading can start after this.
    assert (guest.name(), guest.state) == ("first", MapState.READ)


def test_many_readings_are_joined_and_an_evicted_map_is_read_again(guest, monkeypatch):
    monkeypatch.setattr(jit_maps, "MAX_READINGS", 3)
    for number in range(8):
        guest.append(guest.line(8 * number, 8, b"f%d" % number))
        assert (guest.name(), guest.name(8 * number)) == ("f0", f"f{number}")
    monkeypatch.setattr(jit_maps, "MAX_MAPS", 0)
    assert guest.name(8) == "f1"
    monkeypatch.setattr(jit_maps, "MAX_BYTES", 10)
    assert guest.name(8) is None
    assert "don't fit" in guest.message


def test_a_map_that_costs_too_much_waits_its_turn(guest, monkeypatch):
    monkeypatch.setattr(jit_maps, "SHARE", 1e-9)
    monkeypatch.setattr(jit_maps, "BURST_S", 0)
    guest.append(guest.line(0, 8, b"first"))
    assert guest.name() == "first"
    guest.append(guest.line(8, 8, b"second"))
    assert (guest.name(), guest.name(8)) == ("first", None)


def test_code_in_shared_memory_counts_as_generated(symbolizer):
    with open(os.memfd_create("doublemapper"), "wb") as memory:
        memory.truncate(4096)
        with mmap.mmap(memory.fileno(), 0, mmap.MAP_SHARED, mmap.PROT_READ | mmap.PROT_EXEC):
            image = noted(os.getpid(), symbolizer)
            listing = Path("/proc/self/maps").read_text()
    start = int(re.search(r"^(\w+)-.*doublemapper", listing, re.MULTILINE)[1], 16)
    process = perf_maps(symbolizer).process_of(image)
    assert (image.mapping_at(start).binary.path, process.pid) == ("[anon]", os.getpid())


@pytest.mark.parametrize("fate", ["written at exit", "deleted"])
def test_code_is_named_after_its_container_has_gone(fate, guest):
    guest.append(guest.line(0, 8, b"gone"))
    if fate == "deleted":
        guest.look()
        guest.map.unlink()
    guest.end()
    assert guest.name() == "gone"


@pytest.mark.parametrize("trap", ["link", "fifo", "folder", "another user's", "no entries"])
def test_what_is_not_a_sound_map_is_refused(trap, guest):
    real = guest.map.with_name("real")
    real.write_bytes(b"words\n" if trap == "no entries" else guest.line(0, 8, b"secret"))
    if trap == "link":
        guest.map.symlink_to("real")
    elif trap == "fifo":
        os.mkfifo(guest.map)
    elif trap == "folder":
        guest.map.mkdir()
    else:
        os.chown(real.rename(guest.map), 1234 if trap == "another user's" else 0, 0)
    guest.look()
    assert (guest.name(), guest.state) == (None, MapState.UNUSABLE)
    words = {"another user's": "another user", "no entries": "no sound entry"}
    assert words.get(trap, "not a regular file") in guest.message


def test_of_a_huge_map_only_the_end_is_read(guest):
    guest.append(guest.line(0, 8, b"too early"))
    os.truncate(guest.map, 1 << 40)
    guest.append(b"\n" + guest.line(8, 8, b"latest"))
    assert (guest.name(0), guest.name(8)) == (None, "latest")


def test_hostile_names_stay_text_and_one_frame(guest):
    guest.append(guest.line(0, 8, b"a;b <script>\xff\0\x1b[2J") + guest.line(8, 8, b"x" * 9999))
    assert (guest.name(0), guest.name(8)) == ("a;b <script>\\xff\\x00\x1b[2J", "x" * 512)


def test_processes_with_one_pid_never_get_each_others_names(new_guest, shared_tmp):
    first = new_guest(shared_tmp)
    first.append(first.line(0, 8, b"the first's"))
    first.end()
    subprocess.run(["touch", "--date=2 seconds ago", first.map], check=True)
    second = new_guest(shared_tmp)
    with second.map.open("ab") as file:
        written_ns = second.map.stat().st_mtime_ns
        file.write(second.line(0, 8, b"left over"))
    os.utime(second.map, ns=(written_ns, written_ns))
    assert (second.name(), second.state) == (None, MapState.STALE)
    second.map.write_bytes(first.line(0, 8, b"not the first's") + second.line(0, 8, b"its own"))
    assert second.name() == "its own"
    assert (first.name(), first.state) == (None, MapState.STALE)


def test_code_that_was_mapped_unnoticed_counts_only_if_the_map_has_it(guest):
    later, subject = guest.puppet.address("map"), guest.puppet.address("subject")
    assert not guest.image.covers(later)
    assert guest.frames(subject, later + 1, subject + 1)[1:] == (INCOMPLETE,)
    guest.append(b"%x 8 later\n" % later)
    frames = guest.frames(subject, later + 1, subject + 1)
    assert [frame.name for frame in frames] == ["subject", "later", "subject"]


def test_only_the_latest_entries_are_kept(monkeypatch):
    monkeypatch.setattr(perf_map, "MAX_ENTRIES", 10)
    content = b"".join(b"%x 1 f\n" % number for number in range(100))
    table = SymbolTable(read_map(io.BytesIO(content), 0, 0))
    assert [number for number in range(100) if table.find(number)] == list(range(90, 100))


def test_random_maps_agree_with_the_rule_and_corrupt_ones_never_raise(monkeypatch):
    monkeypatch.setattr(perf_map, "_BLOCK_BYTES", 64)
    generator = random.Random(5)
    for _ in range(300):
        starts = generator.sample(range(200), 20)
        spans = [range(start, start + generator.randint(1, 20)) for start in starts]
        content = b"".join(b"0x%x %X f%d\n" % (s[0], len(s), n) for n, s in enumerate(spans))
        expected = {
            address: f"f{number}"
            for number, span in enumerate(spans)
            if not any(set(span) & set(later) for later in spans[number + 1 :])
            for address in span
        }
        known = JitMap(readings=(SymbolTable(read_map(io.BytesIO(content), 0, 0)),))
        assert {at: name for at in range(220) if (name := known.find(at))} == expected

        junk = [b"\n", b" ", b"f" * 16, b"\0", b"-1", generator.randbytes(9), content[:40]]
        damaged = b"".join(generator.choices(junk, k=40))
        table = SymbolTable(read_map(io.BytesIO(damaged), generator.randrange(999), 0))
        assert PROGRESS.unpack(table.metadata)[1] == damaged.rfind(b"\n") + 1
