"""Adopts a target's processes before a policy's first sample, which then has all of its frames.

It goes by the names of the files that they map. Any other is adopted after its first sample.
A policy waits for this only if its target has such a process, and for `MAX_WAIT_S` at most.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from itertools import islice

from fleetprof_agent.process.mappings import (
    ProcessImage,
    image_of_files,
    mapped_paths,
    read_process,
)
from fleetprof_agent.process.stat import ProcessKey, read_stat
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.system.host import CLOCK_TICK_NS
from fleetprof_agent.system.meter import Meter

MAX_WAIT_S = 15.0
_MAX_LOOKED_AT, _MAX_ADOPTED = 4096, 256
_LOOK_S = 1.0
"""How long the engine's thread waits for the look, which a process can make hang."""


class HeadStart:
    """`members` are PIDs with their cgroups' ids, and `files` those of a command yet to be run."""

    def __init__(
        self,
        runtimes: Runtimes,
        meter: Meter,
        uid: str,
        members: Iterable[tuple[int, int]],
        files: Sequence[str],
        on_end: Callable[[], None],
    ) -> None:
        self._runtimes, self._meter, self._uid, self._on_end = runtimes, meter, uid, on_end
        self.ends_at_s = time.monotonic() + MAX_WAIT_S
        """Brought forward once there is nothing to wait for."""
        self._may_go_on = threading.Event()
        threading.Thread(target=self._run, args=(members, files), name="head", daemon=True).start()
        self._may_go_on.wait(_LOOK_S)

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.ends_at_s

    def _run(self, members: Iterable[tuple[int, int]], files: Sequence[str]) -> None:
        try:
            with self._runtimes.keeping_processes():
                with self._meter.preparing():
                    images = list(islice(self._note(members, files), _MAX_ADOPTED))
                for image in images:
                    while not self.is_over and (coming := self._runtimes.awaited(image)):
                        self._may_go_on.set()
                        wait([coming], self.ends_at_s - time.monotonic())
        finally:
            self.ends_at_s = 0.0
            self._may_go_on.set()
            self._on_end()

    def _note(
        self, members: Iterable[tuple[int, int]], files: Sequence[str]
    ) -> Iterable[ProcessImage]:
        binaries, is_runtimes = self._runtimes.binaries, self._runtimes.libraries.search
        if own := list(filter(is_runtimes, [*files, *self._runtimes.libraries_of(files)])):
            yield self._noted(ProcessKey(0, 0, 0, 0), image_of_files(own, binaries), 0)
        for pid, cgroup_id in islice(members, _MAX_LOOKED_AT):
            with contextlib.suppress(OSError):
                if not any(is_runtimes(os.fsdecode(path)) for path in mapped_paths(pid)):
                    continue
                if (stat := read_stat(pid)) and (image := read_process(pid, binaries)):
                    key = ProcessKey(pid, stat.start_ticks * CLOCK_TICK_NS, 0, stat.start_stack)
                    yield self._noted(key, image, cgroup_id)

    def _noted(self, key: ProcessKey, image: ProcessImage, cgroup_id: int) -> ProcessImage:
        image.owner.cgroup_id = cgroup_id
        image.owner.add([self._uid])
        self._runtimes.recognise(key, image)
        return image
