"""Has the worker inspect each file once, to tell which build of a runtime it holds, if any.

A process's program is inspected, and any library whose path suggests the runtime. So one that was
renamed is found, and so is one that another program embeds. Its other files are inspected only if
it turns out to have the runtime's frames even so.
"""

import functools
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakSet, ref

from fleetprof_agent.process.binaries import VDSO, Binary
from fleetprof_agent.process.files import Identity
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.jobs import JobKind, Outcome
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler

_MAX_CANDIDATES, _MAX_FILES = 4, 64

Build = TypeVar("Build")


class _Waiting(NamedTuple):
    processes: WeakSet[ProcessImage]
    done: Callable[[Outcome], None]
    """One for all of them, so that the scheduler calls it once."""
    attempts: list[Future[None]]
    """Each ends with an answer, or a failure."""


@dataclass
class _Process:
    key: ProcessKey
    unanswered: dict[Identity, Binary]
    newest: ref[ProcessImage]
    """An answer is given once, so it must come with all the code that has been mapped by then."""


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
        self._telling = threading.RLock()
        """So that `found` hears of a process's newest image last."""
        self._builds: dict[Identity, Build | None] = {}
        self._waiting: dict[Identity, _Waiting] = {}

    def note(self, key: ProcessKey, image: ProcessImage) -> None:
        """The program comes first: it is mapped below its libraries."""
        process = image.runtime_state.setdefault(self, _Process(key, {}, ref(image)))
        candidates = (
            (identity, binary)
            for at, (identity, binary) in enumerate(_files_of(image))
            if not at or self._libraries.search(binary.path)
        )
        with self._telling:
            process.newest = ref(image)
            process.unanswered.update(islice(candidates, _MAX_CANDIDATES))
            self.unanswered(image)
        self._ask(image)

    def note_other_files(self, image: ProcessImage) -> None:
        """Has the next `wait_for` ask about those that `note` left out, too."""
        if process := image.runtime_state.get(self):
            process.unanswered.update(islice(_files_of(image), _MAX_FILES))

    def wait_for(
        self, image: ProcessImage, pending: Pending, *then: Callable[[Pending], None]
    ) -> None:
        """For the thread that names stacks. `then` is called after each answer or failure."""
        awaited = self._scheduler.awaited
        for identity, binary in self.unanswered(image).items():
            # Before it is asked for, since the answer may come at once.
            awaited.add((identity, self._kind))
            if not self._request(image, identity, binary):
                awaited.discard((identity, self._kind))
            pending.add((identity, self._kind), *then)

    def unanswered(self, image: ProcessImage) -> dict[Identity, Binary]:
        """The process's files that have yet to be inspected. `found` has heard of the others."""
        process: _Process | None = image.runtime_state.get(self)
        if process is None:
            return {}
        for identity, binary in process.unanswered.copy().items():
            with self._lock:
                if identity not in self._builds:
                    continue
                build = self._builds[identity]
                remember(self._builds, identity, build)
            with self._telling:
                if build:
                    self._found(process.key, process.newest() or image, binary, build)
                process.unanswered.pop(identity, None)
        return process.unanswered.copy()

    def coming(self, image: ProcessImage) -> Future[None] | None:
        """The inspection of one of its files, if any is under way."""
        while unanswered := self.unanswered(image):
            with self._lock:
                waits = filter(None, map(self._waiting.get, unanswered))
                attempt = next((each for waiting in waits for each in waiting.attempts), None)
                if attempt or not unanswered.keys() & self._builds.keys():
                    return attempt
        return None

    def review(self, is_sampling: bool) -> None:
        """Forgets what is gone, and asks again where an inspection failed."""
        with self._lock:
            self._waiting = {
                identity: waiting
                for identity, waiting in self._waiting.items()
                if (is_sampling and waiting.processes) or waiting.attempts
            }
            again = [
                image
                for identity, waiting in self._waiting.items()
                if not self._scheduler.is_waiting(identity, self._kind)
                for image in islice(waiting.processes, 1)
            ]
        for image in again:
            self._ask(image)

    def _ask(self, image: ProcessImage) -> None:
        for identity, binary in self.unanswered(image).items():
            self._request(image, identity, binary)

    def _request(self, image: ProcessImage, identity: Identity, binary: Binary) -> bool:
        """Each process asks, since the file is had through whichever of them still lives."""
        with self._lock:
            new = _Waiting(WeakSet(), functools.partial(self._inspected, identity), [])
            waiting = self._waiting.setdefault(identity, new)
            waiting.processes.add(image)
            if not waiting.attempts:
                waiting.attempts.append(Future())
        if self._scheduler.request(binary, self._kind, waiting.done, image):
            return True
        self._end_attempt(waiting)
        return False

    def _end_attempt(self, waiting: _Waiting | None) -> None:
        with self._lock:
            attempt = waiting.attempts.pop() if waiting and waiting.attempts else None
        if attempt:
            attempt.set_result(None)

    def _inspected(self, identity: Identity, outcome: Outcome) -> None:
        waiting = self._waiting.get(identity)
        try:
            if outcome.is_final or not outcome.was_tried:
                self._settle(identity, outcome)
        finally:
            self._end_attempt(waiting)
            self._scheduler.awaited.discard((identity, self._kind))

    def _settle(self, identity: Identity, outcome: Outcome) -> None:
        """Either there is an answer, or none of those that asked has the file any more."""
        build = self._unpack(outcome.content) if outcome.content else None
        with self._lock:
            if outcome.is_final:
                remember(self._builds, identity, build)
            waiting = self._waiting.pop(identity, None)
            images = list(waiting.processes) if waiting else []
        for image in images:
            with self._telling:
                self.unanswered(image)
                image.runtime_state[self].unanswered.pop(identity, None)


def _files_of(image: ProcessImage) -> Iterable[tuple[Identity, Binary]]:
    mapped = (mapping.binary for mapping in image.mappings)
    return {it.identity: it for it in mapped if it.identity and it.identity != VDSO}.items()
