"""Where a process with generated code keeps its perf map, noted while the process is there.

A map is called after a PID, which an earlier process or program may have had, which a later one may
take, and which a process of another container may have too.
"""

import contextlib
import os
import re
import time
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fleetprof_agent.process.files import open_inside
from fleetprof_agent.process.held_paths import HeldPath, HeldPaths
from fleetprof_agent.process.stat import ProcessKey, read_stat, read_status
from fleetprof_agent.runtimes.perfmap.compilers import UNKNOWN, Compiler
from fleetprof_agent.system.host import CLOCK_TICK_NS
from fleetprof_agent.system.recent import remember

CLOCK_SLACK_NS = 20_000_000
"""File times come from a clock that moves only at each tick of the kernel."""

_OWN_PID = re.compile(rb"^NSpid:.*\t(\d+)$", re.MULTILINE)
_USERS = re.compile(rb"^Uid:\t(.*)$", re.MULTILINE)


class Program(NamedTuple):
    """One exec of one process. Later ones sort last: within one clock tick, PIDs give the order."""

    start_ticks: int
    pid: int
    exec_count: int
    start_stack: int
    """Tells one exec from the next in /proc."""

    @property
    def is_running(self) -> bool:
        stat = read_stat(self.pid)
        return stat is not None and not stat.exited and stat.start_ticks == self.start_ticks


class _Claim(NamedTuple):
    program: Program
    began_ns: int
    is_dated: bool
    """Whether that is known to be after its exec."""
    is_shared: bool
    """An earlier process with this PID and this /tmp was still running."""


_latest_claims = WeakKeyDictionary[HeldPath, dict[int, _Claim]]()
"""For each /tmp, by own PID."""


class JitProcess(NamedTuple):
    key: Program
    began_ns: int
    """By the monotonic clock. A map that was last written before then is not its own."""
    is_shared: bool
    """Another process may be writing to its map."""
    own_pid: int
    """In its own PID namespace."""
    owners: tuple[int, ...]
    """Who may have written its map. Anyone can put a file in a shared /tmp."""
    compiler: Compiler
    root: HeldPath | None
    tmp: HeldPath | None
    """A container's /tmp can't be reached from its root once its mounts are gone."""
    map_file: HeldPath | None = None
    """In case it is deleted."""

    @property
    def map_name(self) -> bytes:
        return b"perf-%d.map" % self.own_pid


def locate(
    key: ProcessKey, compiler: Compiler, root: HeldPath | None, held_paths: HeldPaths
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
    program = Program(stat.start_ticks, pid, key.exec_count, key.start_stack or stat.start_stack)
    claims = _latest_claims.setdefault(tmp, {}) if tmp else {}
    claim = _claim(program, compiler, claims.get(own_pid))
    if own_pid not in claims or claims[own_pid].program[:3] <= program[:3]:
        remember(claims, own_pid, claim, limit=1024)
    _, began_ns, _, is_shared = claim
    process = JitProcess(program, began_ns, is_shared, own_pid, owners, compiler, root, tmp)
    return process._replace(map_file=_hold(tmp, process.map_name, held_paths))


def has_successor(process: JitProcess) -> bool:
    """Whether a later process or program has its PID and its /tmp, and may have written the map."""
    own = process.key
    latest = _latest_claims[process.tmp].get(process.own_pid) if process.tmp else None
    if latest and latest.program[:3] > own[:3]:
        return True
    if (now := read_stat(own.pid)) is None:
        return False
    if now.start_ticks != own.start_ticks:
        return own.pid == process.own_pid
    return now.start_stack not in (own.start_stack, 0)


def _claim(program: Program, compiler: Compiler, earlier: _Claim | None) -> _Claim:
    if earlier and earlier.program == program:
        claim = earlier
    elif earlier and earlier.program[:2] == program[:2]:
        claim = _Claim(program, time.monotonic_ns(), False, earlier.is_shared)
    else:
        began_ns = _monotonic_at_tick(program.start_ticks) - CLOCK_SLACK_NS
        claim = _Claim(program, began_ns, False, bool(earlier and earlier.program.is_running))
    # The kernel keeps no time of an exec. But that ends all other threads, and each of the known
    # compilers starts some before it compiles.
    if claim.is_dated or compiler is UNKNOWN or not (ticks := _oldest_thread_ticks(program.pid)):
        return claim
    return claim._replace(began_ns=_monotonic_at_tick(ticks), is_dated=True)


def _oldest_thread_ticks(pid: int) -> int:
    """The start of its oldest thread but the first, or zero. They are listed by age."""
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/task") as threads:
        for thread in islice(threads, 1, 2):
            return stat.start_ticks if (stat := read_stat(int(thread.name))) else 0
    return 0


def _monotonic_at_tick(ticks: int) -> int:
    return ticks * CLOCK_TICK_NS - time.clock_gettime_ns(time.CLOCK_BOOTTIME) + time.monotonic_ns()


def _hold(
    folder: HeldPath | None, name: bytes, held_paths: HeldPaths, follows_links: bool = False
) -> HeldPath | None:
    if folder:
        with contextlib.suppress(OSError):
            return held_paths.share(open_inside(folder.descriptor, name, follows_links, True))
    return None
