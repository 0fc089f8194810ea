"""Perf maps that the test writes, for a real process with anonymous code and a /tmp of its own."""

import mmap
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from fleetprof.profiles.model import INCOMPLETE, FrameKind
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.runtimes.perfmap import jit_map, reader
from fleetprof_agent.runtimes.perfmap import runtime as jit_maps
from fleetprof_agent.runtimes.perfmap.history import Doubt
from fleetprof_agent.runtimes.perfmap.jit_map import MapState
from fleetprof_agent.runtimes.perfmap.location import CLOCK_SLACK_NS
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.symbols.generated import Sampled
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.support.waiting import wait_for
from tools.languages import find_node

CONTAINER = ("unshare", "--pid", "--kill-child", "--mount", "--propagation", "private")


def now_ns():
    """A time that is surely after all that has been written, and before all that will be."""
    time.sleep(2 * CLOCK_SLACK_NS / 1e9)
    taken_ns = time.monotonic_ns()
    time.sleep(CLOCK_SLACK_NS / 1e9)
    return taken_ns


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

    def frames(self, *addresses, sampled=None):
        sampled = sampled or Sampled(*[now_ns()] * 2)
        wait_for(self._symbolizer.prepare([(self.image, [], addresses)]).advance, 120)
        return self._symbolizer.name(self.image, [], addresses, False, True, sampled)

    def name(self, offset=0, sampled=None):
        (frame,) = self.frames(self.code + offset, sampled=sampled)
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
    return lambda folder=None, program=app: Guest(start, program, symbolizer, binaries, folder)


@pytest.fixture
def guest(new_guest):
    return new_guest()


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_map_is_followed_as_it_appears_and_grows(on_disk, new_guest, shared_tmp):
    guest = new_guest(shared_tmp if on_disk else None)
    assert (guest.name(), guest.state) == (None, MapState.MISSING)
    assert "/tmp/perf-1.map" in guest.message
    half = guest.line(64, 16, b"second of two")
    guest.append(guest.line(0, 32, b"first") + half[:-8])
    assert [guest.name(each) for each in (0, 31, 32, 64)] == ["first", "first", None, None]
    guest.append(half[-8:] + guest.line(16, 8, b"in its place"))
    assert [guest.name(each) for each in (0, 16, 64)] == [None, "in its place", "second of two"]
    assert guest.state is MapState.READ


def test_each_sample_gets_the_name_of_the_code_that_was_there_then(guest):
    guest.append(guest.line(0, 32, b"old") + guest.line(64, 8, b"lasting"))
    guest.look()
    before_ns = now_ns()
    guest.look()
    guest.append(guest.line(0, 32, b"new") + guest.line(64, 8, b"lasting"))
    after_ns = now_ns()
    assert guest.name(0, Sampled(before_ns, before_ns)) == "old"
    assert guest.name(0, Sampled(after_ns, after_ns)) == "new"
    assert guest.name(64, Sampled(before_ns, after_ns)) == "lasting"
    assert (guest.name(0, Sampled(before_ns, after_ns)), guest.state) == (None, Doubt.REPLACED)
    assert "took its place" in guest.message


def test_a_map_is_dated_between_readings_too(guest, symbolizer):
    guest.append(guest.line(0, 8, b"first"))
    guest.look()
    growth, times_ns = guest.image.runtime_state[perf_maps(symbolizer)], {}
    for name in ("second", "third"):
        guest.append(guest.line(0, 8, name.encode()))
        at_ns = times_ns[name] = now_ns()
        wait_for(lambda: growth.most_size_at(at_ns) == guest.map.stat().st_size)  # noqa: B023
    guest.append(guest.line(0, 8, b"fourth"))
    assert [guest.name(0, Sampled(at, at)) for at in times_ns.values()] == list(times_ns)


def test_code_that_was_listed_after_its_sample_has_no_name(guest):
    guest.append(guest.line(64, 8, b"other"))
    sampled_ns = now_ns()
    guest.look()
    guest.append(guest.line(0, 8, b"later"))
    for sampled in (Sampled(sampled_ns, sampled_ns), Sampled(sampled_ns, now_ns(), True)):
        assert (guest.name(0, sampled), guest.state) == (None, Doubt.LISTED_LATE)
    assert guest.name(0, Sampled(sampled_ns, now_ns())) == "later"


def test_a_map_that_is_written_anew_names_only_what_two_snapshots_agree_on(guest, monkeypatch):
    def write_snapshot(number):
        lines = guest.line(64, 8, b"f%d" % number) + guest.line(0, 8, b"lasting")
        guest.map.write_bytes(lines)

    monkeypatch.setattr(reader, "SNAPSHOT_WAIT_S", 0)
    for number in range(2):
        write_snapshot(number)
        guest.name()
    between = Sampled(*[now_ns()] * 2)
    assert (guest.name(0, between), guest.state) == (None, Doubt.OLD_SNAPSHOT)
    write_snapshot(2)
    assert (guest.name(0, between), guest.name(64, between), guest.name()) == (
        "lasting",
        None,
        None,
    )


@pytest.mark.parametrize("was_read", [True, False])
def test_a_log_that_was_emptied_names_nothing_that_it_may_have_lost(was_read, new_guest, app):
    guest = new_guest(program=shutil.copy(app, Path(app).with_name("node")))
    guest.append(guest.line(0, 8, b"the old one"))
    guest.look()
    assert not was_read or guest.name() == "the old one"
    sampled_ns = now_ns()
    guest.map.write_bytes(guest.line(0, 8, b"new"))
    assert (guest.name(0, Sampled(sampled_ns, now_ns())), guest.name()) == (None, "new")


def test_a_map_that_can_no_longer_be_read_names_no_later_sample(guest):
    guest.append(guest.line(0, 8, b"first"))
    assert guest.name() == "first"
    guest.append(guest.line(0, 8, b"second"))
    os.chown(guest.map, 1234, 0)
    assert (guest.name(), guest.name(), guest.state) == (None, None, MapState.UNUSABLE)


def test_a_map_that_has_not_changed_is_not_read_again(guest, symbolizer):
    guest.append(guest.line(0, 8, b"first"))
    assert guest.name() == "first"
    symbolizer.close()  # No reading can start after this.
    assert (guest.name(), guest.state) == ("first", MapState.READ)


def test_many_readings_are_joined_and_an_evicted_map_is_read_again(guest, monkeypatch):
    monkeypatch.setattr(jit_map, "MAX_READINGS", 3)
    for number in range(8):
        guest.append(guest.line(8 * number, 8, b"f%d" % number))
        assert (guest.name(), guest.name(8 * number)) == ("f0", f"f{number}")
    monkeypatch.setattr(jit_maps, "MAX_MAPS", 0)
    assert guest.name(8) == "f1"
    monkeypatch.setattr(jit_maps, "MAX_BYTES", 10)
    assert guest.name(8) is None
    assert "don't fit" in guest.message


def test_a_map_that_costs_too_much_waits_its_turn(guest, monkeypatch):
    monkeypatch.setattr(jit_map, "SHARE", 1e-9)
    monkeypatch.setattr(jit_map, "BURST_S", 0)
    guest.append(guest.line(0, 8, b"first"))
    assert guest.name() == "first"
    guest.append(guest.line(0, 8, b"second"))
    assert (guest.name(), guest.state) == (None, MapState.POSTPONED)


def test_code_in_shared_memory_counts_as_generated(symbolizer):
    with open(os.memfd_create("doublemapper"), "wb") as memory:
        memory.truncate(4096)
        with mmap.mmap(memory.fileno(), 0, mmap.MAP_SHARED, mmap.PROT_READ | mmap.PROT_EXEC):
            image = noted(os.getpid(), symbolizer)
            listing = Path("/proc/self/maps").read_text()
    start = int(re.search(r"^(\w+)-.*doublemapper", listing, re.MULTILINE)[1], 16)
    process = image.runtime_state[perf_maps(symbolizer)].process.key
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
    assert (second.name(), second.state) == (None, MapState.LEFT_OVER)
    second.map.write_bytes(first.line(0, 8, b"not the first's") + second.line(0, 8, b"its own"))
    assert second.name() == "its own"
    assert (first.name(), first.state) == (None, MapState.TAKEN)


def test_of_a_map_that_was_left_over_only_what_is_added_counts(guest, monkeypatch):
    monkeypatch.setattr(jit_map, "MAX_READINGS", 2)
    guest.append(guest.line(0, 8, b"left over"))
    subprocess.run(["touch", "--date=1 hour ago", guest.map], check=True)
    assert guest.name() is None
    for number in range(1, 5):
        guest.append(guest.line(8 * number, 8, b"added"))
        assert (guest.name(), guest.name(8)) == (None, "added")


def test_two_containers_that_write_one_map_get_no_names_from_it(new_guest, shared_tmp):
    guests = [new_guest(shared_tmp) for _ in range(2)]
    for guest in guests:
        guest.append(guest.line(0, 8, b"either's"))
    assert [(each.name(), each.state) for each in guests] == [(None, MapState.TAKEN)] * 2


@pytest.mark.usefixtures("root")
def test_the_map_of_an_earlier_exec_is_not_used(symbolizer, workloads, tmp_path):
    """The shell stands for a program that compiled, and that was never sampled."""
    script = """mount -t tmpfs none /tmp && echo '1000 8 earlier' >/tmp/perf-$$.map && sleep 0.1 &&
        exec "$0" -e 'require("fs").writeFileSync("ready", ""); setInterval(() => 0, 1e6)'"""
    command = ("env", f"--chdir={tmp_path}", "unshare", "--mount", "--propagation=private")
    node = workloads.hold("node", *command, "sh", "-c", script, find_node()).go()
    wait_for((tmp_path / "ready").exists)
    image = noted(node.pid, symbolizer)
    wait_for(symbolizer.prepare([(image, [], [0x1000])]).advance, 120)
    frames = symbolizer.name(image, [], [0x1000], False, True, Sampled())
    assert not frames[0].is_named
    assert perf_maps(symbolizer).state_of(image) is MapState.LEFT_OVER


def test_code_that_was_mapped_unnoticed_counts_only_if_the_map_has_it(guest):
    later, subject = guest.puppet.address("map"), guest.puppet.address("subject")
    assert not guest.image.covers(later)
    assert guest.frames(subject, later + 1, subject + 1)[1:] == (INCOMPLETE,)
    guest.append(b"%x 8 later\n" % later)
    frames = guest.frames(subject, later + 1, subject + 1)
    assert [frame.name for frame in frames] == ["subject", "later", "subject"]
