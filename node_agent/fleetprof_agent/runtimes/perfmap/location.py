"""Where a process with generated code keeps its perf map, noted while the process is there."""

import contextlib
import re
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fleetprof_agent.process.files import open_inside
from fleetprof_agent.process.held_paths import HeldPath, HeldPaths
from fleetprof_agent.process.stat import ProcessKey, read_stat, read_status
from fleetprof_agent.system.recent import remember

_OWN_PID = re.compile(rb"^NSpid:.*\t(\d+)$", re.MULTILINE)
_USERS = re.compile(rb"^Uid:\t(.*)$", re.MULTILINE)

_latest_starts = WeakKeyDictionary[HeldPath, dict[int, tuple[int, int]]]()
"""For each /tmp, by own PID: the start and the node's PID of the latest with a map there."""


class JitProcess(NamedTuple):
    pid: int
    start_ticks: int
    start_stack: int
    """Tells one exec from the next."""
    own_pid: int
    """In its own PID namespace."""
    owners: tuple[int, ...]
    """Who may have written its map. Anyone can put a file in a shared /tmp."""
    compiler: str
    """Such as "libjvm". Empty for one that isn't known."""
    root: HeldPath | None
    tmp: HeldPath | None
    """A container's /tmp can't be reached from its root once its mounts are gone."""
    map_file: HeldPath | None
    """In case it is deleted."""

    @property
    def key(self) -> tuple[int, int, int]:
        return self.pid, self.start_ticks, self.start_stack

    @property
    def map_name(self) -> bytes:
        return b"perf-%d.map" % self.own_pid


def locate(
    key: ProcessKey, compiler: str, root: HeldPath | None, held_paths: HeldPaths
) -> JitProcess | None:
    """None if the process has gone. Paths are walked only through the kernel's cache."""
    pid = key.pid
    status, stat = read_status(pid), read_stat(pid)
    users = _USERS.search(status)
    if stat is None or users is None or (key.start_ns and not key.matches(stat)):
        return None
    own_pid = int(found[1]) if (found := _OWN_PID.search(status)) else pid
    owners = tuple({0, *map(int, users[1].split())})
    tmp = _hold(root, b"tmp", held_paths, follows_links=True)
    starts = _latest_starts.setdefault(tmp, {}) if tmp else {}
    if starts.get(own_pid, (0, 0)) < (stat.start_ticks, pid):
        remember(starts, own_pid, (stat.start_ticks, pid), limit=1024)
    process = JitProcess(pid, *stat[:2], own_pid, owners, compiler, root, tmp, None)
    return process._replace(map_file=_hold(tmp, process.map_name, held_paths))


def has_successor(process: JitProcess) -> bool:
    """Whether a later process has its PID and its /tmp, and so may have written the map."""
    # Two can start within one clock tick, and PIDs then give their order.
    latest = _latest_starts[process.tmp].get(process.own_pid) if process.tmp else None
    if latest and latest > (process.start_ticks, process.pid):
        return True
    now = read_stat(process.pid) if process.pid == process.own_pid else None
    return now is not None and now.start_ticks != process.start_ticks


def _hold(
    folder: HeldPath | None, name: bytes, held_paths: HeldPaths, follows_links: bool = False
) -> HeldPath | None:
    if folder:
        with contextlib.suppress(OSError):
            return held_paths.share(open_inside(folder.descriptor, name, follows_links, True))
    return None
