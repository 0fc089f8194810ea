"""Has the worker inspect each file once, to tell which build of a runtime it holds, if any.

A process's program is inspected, and any library whose path suggests the runtime. So one that was
renamed is found, and so is one that another program embeds.
"""

import functools
import re
import threading
from collections.abc import Callable
from itertools import islice
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from fleetprof_agent.process.binaries import VDSO, Binary
from fleetprof_agent.process.files import Identity
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.jobs import JobKind, Outcome
from fleetprof_agent.worker.scheduler import JobScheduler

_MAX_CANDIDATES = 4

Build = TypeVar("Build")


class _Waiting(NamedTuple):
    processes: WeakKeyDictionary[ProcessImage, ProcessKey]
    done: Callable[[Outcome], None]
    """One for all of them, so that the scheduler calls it once."""


class Inspections(Generic[Build]):
    """For any thread. Nothing here waits.

    The job of this `kind` answers nothing for a file without the runtime, and else what `unpack`
    takes. `found` is called for each process that has such a file, at once or from another thread.
    """

    def __init__(
        self,
        scheduler: JobScheduler,
        kind: JobKind,
        libraries: re.Pattern[str],
        unpack: Callable[[bytes], Build],
        found: Callable[[ProcessKey, ProcessImage, Binary, Build], None],
    ) -> None:
        self._scheduler, self._kind, self._libraries = scheduler, kind, libraries
        self._unpack, self._found = unpack, found
        self._lock = threading.Lock()
        self._builds: dict[Identity, Build | None] = {}
        self._waiting: dict[Identity, _Waiting] = {}

    def note(self, key: ProcessKey, image: ProcessImage) -> list[Binary]:
        """Returns the files that have yet to be inspected."""
        asked = []
        for identity, binary in self._candidates(image):
            with self._lock:
                build, waiting = self._builds.get(identity), None
                if identity in self._builds:
                    remember(self._builds, identity, build)
                else:
                    done = functools.partial(self._inspected, identity)
                    waiting = self._waiting.setdefault(
                        identity, _Waiting(WeakKeyDictionary(), done)
                    )
                    waiting.processes[image] = key
            if build:
                self._found(key, image, binary, build)
                break
            # Each process asks, since the file is had through whichever of them still lives.
            if waiting:
                asked.append(binary)
                self._scheduler.request(binary, self._kind, waiting.done, image)
        return asked

    def review(self, is_sampling: bool) -> None:
        """Forgets what is gone, and asks again where an inspection failed."""
        with self._lock:
            self._waiting = {
                identity: waiting
                for identity, waiting in self._waiting.items()
                if is_sampling and waiting.processes
            }
            failed = [
                waiting
                for identity, waiting in self._waiting.items()
                if not self._scheduler.is_waiting(identity, self._kind)
            ]
            again = [pair for each in failed for pair in islice(each.processes.items(), 1)]
        for image, key in again:
            self.note(key, image)

    def _inspected(self, identity: Identity, outcome: Outcome) -> None:
        if not outcome.is_final:
            return
        build = self._unpack(outcome.content) if outcome.content else None
        with self._lock:
            remember(self._builds, identity, build)
            waiting = self._waiting.pop(identity, None)
            processes = list(waiting.processes.items()) if build and waiting else []
        for image, key in processes:
            self.note(key, image)

    def _candidates(self, image: ProcessImage) -> list[tuple[Identity, Binary]]:
        """The program comes first: it is mapped below its libraries."""
        mapped = (mapping.binary for mapping in image.mappings)
        files = {each.identity: each for each in mapped if each.identity and each.identity != VDSO}
        return [
            (identity, binary)
            for at, (identity, binary) in enumerate(files.items())
            if not at or self._libraries.search(binary.path)
        ][:_MAX_CANDIDATES]
