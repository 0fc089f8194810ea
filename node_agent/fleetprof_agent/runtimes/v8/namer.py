"""Names the frames that bpf/runtimes/v8.c has read.

The kernel sends a small record for each function or piece of code that it meets for the first time.
The process is then read at once, since it may end or collect them long before its stacks are named.
"""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared, unpacker
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.adopting import AdoptingRuntime
from fleetprof_agent.runtimes.interface import FrameNamer, Placement, RawFrames
from fleetprof_agent.runtimes.v8.builds import Build
from fleetprof_agent.runtimes.v8.codes import JAVASCRIPT, UNREAD, Code
from fleetprof_agent.runtimes.v8.functions import Functions, UnfinishedError
from fleetprof_agent.runtimes.v8.heap import Heap
from fleetprof_agent.runtimes.v8.modules import name_modules
from fleetprof_agent.worker.pending import Pending

REGEXP = Frame("<regexp>", JAVASCRIPT)

MAX_FRAMES_KEPT = 20_000
_MAX_WAITING, _RECORDS_PER_JOB, _TRIES = 8192, 64, 3
_BYTES_PER_ID = 120
_unpack_record = unpacker(shared.v8_record)


class _Waiting(NamedTuple):
    record_id: int
    record: Any
    tries_left: int


class _Process:
    def __init__(self, state: Any) -> None:
        self.state = state
        self.functions = Functions(state.build)
        self.waiting = deque[_Waiting]()
        self.failed = deque[_Waiting](maxlen=_MAX_WAITING)
        """To be tried once more before naming, since a collection may have been under way."""
        self.read: dict[int, Code | None] = {}
        """Held back until their scripts' lines have been read."""
        self.is_read: Future[None] | None = None
        """While it has work in hand."""
        self.counted_bytes = 0

    def read_some(self, memory: ProcessMemory) -> None:
        """One job's worth."""
        heap = Heap(memory, self.state.build.types)
        for _ in range(min(len(self.waiting), _RECORDS_PER_JOB)):
            record_id, record, tries_left = each = self.waiting.popleft()
            try:
                code = self.functions.read(heap, record.kind, record.object, record.serial)
            except UnfinishedError:
                self.waiting.append(each)
                break
            except ReadError:
                code = None
                if tries_left > 1:
                    again = self.waiting if tries_left > 2 else self.failed
                    again.append(each._replace(tries_left=tries_left - 1))
            self.read[record_id] = code
        self.functions.index_scripts(heap)


class Namer(FrameNamer):
    def __init__(self, runtime: AdoptingRuntime) -> None:
        self._runtime = runtime
        self._lock = threading.RLock()
        self._processes: dict[int, _Process] = {}
        self._codes: dict[int, Code | None] = {}
        """By id. None for one that could not be read."""
        self._frames: dict[tuple[int, int], list[Frame]] = {}

    def add_record(self, record_id: int, payload: bytes) -> int:
        """What reading it takes is counted with its process's next record."""
        record = _unpack_record(payload)
        if self._codes.get(record_id) or not (state := self._runtime.state_of(record.pid)):
            return 0
        with self._lock:
            process = self._processes.get(record.pid)
            if not process or process.state.salt != state.salt:
                process = self._processes[record.pid] = _Process(state)
            if len(process.waiting) < _MAX_WAITING:
                process.waiting.append(_Waiting(record_id, record, _TRIES))
            self._start(record.pid, process)
            counted, process.counted_bytes = process.counted_bytes, process.functions.size_bytes
        return _BYTES_PER_ID + process.counted_bytes - counted

    def prepare(self, image: ProcessImage, pending: Pending) -> None:
        with self._lock:
            if not (process := self._processes.get(image.pid)):
                return
            process.waiting += [process.failed.popleft() for _ in range(len(process.failed))]
            self._start(image.pid, process)
            is_read = process.is_read
        if is_read:
            self._runtime.wait_for(is_read, pending)

    def is_final(self, words: Sequence[tuple[int, int]]) -> bool:
        return all(first <= shared.V8_BUILTIN or first in self._codes for first, _ in words)

    def frames(
        self, image: ProcessImage | None, words: Sequence[tuple[int, int]]
    ) -> list[list[Frame]]:
        known = self._frames
        named = [known.get(each) or self._frames_of(*each) for each in words]
        if [UNREAD] in named:
            name_modules(named, [position >> 32 for _, position in words])
        return named

    def place(
        self, image: ProcessImage | None, native: Sequence[Frame], is_whole: bool, raw: RawFrames
    ) -> Placement:
        state = self._runtime.state_of(image) if image else None
        runs: dict[int, list[Frame]] = {}
        named = self.frames(image, raw.words)
        for place, (first, offset), frames in zip(raw.places, raw.words, named, strict=True):
            if place >= len(native):
                break
            if first == shared.V8_BUILTIN:
                builtin = _builtin(state.build, state.path, offset) if state else [native[place]]
                runs.setdefault(place, []).extend(builtin)
            else:
                runs.setdefault(place, []).extend(frames)
        return Placement(runs)

    def _frames_of(self, first: int, position: int) -> list[Frame]:
        if first == shared.V8_BUILTIN:
            return []
        if not (code := self._codes.get(first)):
            return [REGEXP if first == shared.V8_REGEXP else UNREAD]
        if len(self._frames) >= MAX_FRAMES_KEPT:
            self._frames.clear()
        frames = self._frames[first, position] = code.frames(position)
        return frames

    def _start(self, pid: int, process: _Process) -> None:
        if process.waiting and not process.is_read:
            process.is_read = Future()
            self._read_more(pid, process)

    def _read_more(self, pid: int, process: _Process) -> None:
        job = self._runtime.read(pid, process.read_some)
        job.add_done_callback(partial(self._have_read, pid, process))

    def _have_read(self, pid: int, process: _Process, job: Future[None]) -> None:
        with self._lock:
            if job.exception():
                process.read.update((each.record_id, None) for each in process.waiting.copy())
                process.waiting.clear()
                process.functions.unindexed.clear()
            if not process.functions.unindexed:
                read, process.read = process.read, {}
                self._codes.update(read)
            if process.waiting or process.functions.unindexed:
                self._read_more(pid, process)
            elif is_read := process.is_read:
                process.is_read = None
                is_read.set_result(None)


def _builtin(build: Build, path: str, offset: int) -> list[Frame]:
    name = build.builtin_at(offset)
    return [Frame(name, FrameKind.NATIVE, path)] if name else []
