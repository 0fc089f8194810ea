"""Where a process with generated code keeps its perf map, noted while the process is there."""

import contextlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from fleetprof_agent.process.files import open_inside
from fleetprof_agent.process.held_paths import HeldPath, HeldPaths
from fleetprof_agent.process.stat import parse_stat
from fleetprof_agent.system.recent import remember

JVM, NODE = "JVM", "Node.js"
_RUNTIMES = {
    "libjvm": JVM,
    "node": NODE,
    "nodejs": NODE,
    "libnode": NODE,
    "libcoreclr": ".NET",
    "beam.smp": "Erlang",
}
_OWN_PID = re.compile(rb"^NSpid:.*\t(\d+)$", re.MULTILINE)
_USERS = re.compile(rb"^Uid:\t(.*)$", re.MULTILINE)


class JitProcess(NamedTuple):
    pid: int
    start_ticks: int
    start_stack: int
    """Tells one exec from the next."""
    own_pid: int
    """In its own PID namespace."""
    owners: tuple[int, ...]
    """Who may have written its map. Anyone can put a file in a shared /tmp."""
    runtime: str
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


def note_jit_process(
    pid: int,
    stat: bytes,
    status: bytes,
    runtime: str,
    root: HeldPath | None,
    held_paths: HeldPaths,
) -> JitProcess | None:
    """From what /proc says of it. Paths are walked only through the kernel's cache."""
    fields, users = parse_stat(stat), _USERS.search(status)
    if fields is None or users is None:
        return None
    own_pid = int(found[1]) if (found := _OWN_PID.search(status)) else pid
    owners = tuple({0, *map(int, users[1].split())})
    start_ticks, start_stack = fields[:2]
    process = JitProcess(pid, start_ticks, start_stack, own_pid, owners, runtime, root, None, None)
    tmp = _hold(root, b"tmp", held_paths, follows_links=True)
    if tmp and tmp.latest_starts.get(own_pid, (0, 0)) < (start_ticks, pid):
        remember(tmp.latest_starts, own_pid, (start_ticks, pid), limit=1024)
    return process._replace(tmp=tmp, map_file=_hold(tmp, process.map_name, held_paths))


def _hold(
    folder: HeldPath | None, name: bytes, held_paths: HeldPaths, follows_links: bool = False
) -> HeldPath | None:
    if folder:
        with contextlib.suppress(OSError):
            return held_paths.share(open_inside(folder.descriptor, name, follows_links, True))
    return None


def runtime_among(paths: Iterable[str]) -> str:
    """Empty unless one of these files is that of a known JIT compiler."""
    names = {path.rpartition("/")[2].partition(".so")[0] for path in paths}
    return next((runtime for name, runtime in _RUNTIMES.items() if name in names), "")
