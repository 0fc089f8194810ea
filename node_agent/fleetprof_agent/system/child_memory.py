"""Shares what the container's memory limit leaves among the agent's child processes.

On cgroup v2 the kubelet sets `memory.oom.group`, so a child that passes the limit takes the agent
with it. Each child therefore runs under a grant, which it turns into a resource limit. A grant is
what the cgroup has left, less what other running children may still take, less room for the agent
itself to grow. A paused child can't grow, and so holds only what it has touched.

There is one ledger, as there is one container. Any thread may use it.
"""

import contextlib
import errno
import functools
import os
import resource
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fleetprof_agent.system.cgroups import mounts_of, processes_in

_KEPT_FOR_AGENT_BYTES = 128 << 20
"""Or an eighth of a lower limit. A paused child may go on until the agent has taken half."""
_NO_LIMIT = 1 << 62
_LOOK_AGAIN_S = 0.25


class _Files(NamedTuple):
    limit: str
    usage: str
    reclaimable: tuple[str, ...]


_V2 = _Files("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable"))
_V1 = _Files(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)


class NoMemoryError(OSError):
    def __init__(self, limit_bytes: int) -> None:
        words = f"the agent's memory limit of {limit_bytes >> 20}Mi leaves too little"
        super().__init__(errno.ENOMEM, words)


class Grant(contextlib.AbstractContextManager["Grant"]):
    def __init__(self, granted_bytes: int) -> None:
        self.bytes = granted_bytes
        self.pid = 0
        """Set it once the child runs, so that what it has taken is not counted twice."""
        self._end_child: Callable[[], None] | None = None

    def __exit__(self, *_: object) -> None:
        self.release()

    def pause(self, end_child: Callable[[], None]) -> None:
        """Call once the child is stopped. It is ended if another can't start for lack of memory."""
        with _changed:
            self._end_child = end_child
            _changed.notify_all()

    def resume(self) -> bool:
        """False while there is no room for the rest of the grant."""
        with _changed:
            if self._end_child and self._untaken_bytes() > _free_bytes(keeping=0.5):
                return False
            self._end_child = None
            return True

    def release(self) -> None:
        with _changed:
            _grants.discard(self)
            _changed.notify_all()

    def _untaken_bytes(self) -> int:
        try:
            _, resident, of_files, *_ = Path(f"/proc/{self.pid}/statm").read_bytes().split()
        except OSError:
            return self.bytes
        return max(self.bytes - (int(resident) - int(of_files)) * resource.getpagesize(), 0)


_changed = threading.Condition()
_grants: set[Grant] = set()


def reserve(most_bytes: int, least_bytes: int, patience_s: float) -> Grant:
    """Waits for running children to make room for the most. Raises NoMemoryError."""
    deadline_s = time.monotonic() + patience_s
    with _changed:
        while (free_bytes := _free_bytes()) < most_bytes:
            left_s = deadline_s - time.monotonic()
            if left_s <= 0:
                break
            if not is_in_use():
                ends = [each._end_child for each in _grants if each._end_child]
                if free_bytes >= least_bytes or not ends:
                    break
                for end_child in ends:
                    end_child()
            _changed.wait(min(left_s, _LOOK_AGAIN_S))
        if free_bytes < least_bytes:
            raise NoMemoryError(limit_bytes())
        grant = Grant(min(free_bytes, most_bytes))
        _grants.add(grant)
        return grant


def is_in_use() -> bool:
    """Whether a child is running, whose end or pause will leave more."""
    with _changed:
        return any(each._end_child is None for each in _grants)


def limit_bytes() -> int:
    return _limit_and_usage()[0]


def _free_bytes(keeping: float = 1.0) -> int:
    # In this order, a child that grows meanwhile is counted twice, and not left out.
    promised = sum(each._untaken_bytes() for each in _grants if each._end_child is None)
    limit, used = _limit_and_usage()
    return limit - used - promised - int(keeping * min(_KEPT_FOR_AGENT_BYTES, limit // 8))


def _limit_and_usage() -> tuple[int, int]:
    """Of the nearest cgroup that has a limit. The page cache gives way, and so is no usage."""
    for folder, files in _own_cgroups(Path("/proc/self/cgroup").read_bytes()):
        try:
            limit = int((folder / files.limit).read_bytes())
            if limit < _NO_LIMIT:
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                reclaimable = sum(int(stat.get(name, 0)) for name in files.reclaimable)
                return limit, int((folder / files.usage).read_bytes()) - reclaimable
        except (OSError, ValueError):  # No such controller here, or "max".
            continue
    return _NO_LIMIT, 0


@functools.lru_cache(maxsize=1)
def _own_cgroups(membership: bytes) -> list[tuple[Path, _Files]]:
    """This process's memory cgroup, and then its ancestors."""
    paths = dict(os.fsdecode(line).split(":", 2)[1:] for line in membership.splitlines())
    if "memory" in paths:
        files, path, mounts = _V1, paths["memory"], mounts_of(b"cgroup", option=b"memory")
    else:
        files, path, mounts = _V2, paths.get("", "/"), mounts_of(b"cgroup2")
    for mount in mounts:
        if own := _holder_of_this_process(mount, path):
            return [(each, files) for each in (own, *own.parents) if each.is_relative_to(mount)]
    return []


def _holder_of_this_process(mount: Path, path: str) -> Path | None:
    """In a cgroup namespace, the path says nothing of where it is in the host's mount."""
    if os.getpid() in processes_in(folder := mount / path.lstrip("/")):
        return folder
    folders = (Path(each) for each, _, _ in os.walk(mount))
    return next((each for each in folders if os.getpid() in processes_in(each)), None)
