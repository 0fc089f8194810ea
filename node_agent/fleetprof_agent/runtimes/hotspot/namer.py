"""Names the frames that bpf/runtimes/hotspot.c has read.

BPF sends a record for each method and address that is new to a table of stacks. The JVM is read for
it at once, since by the interval's end the code may have been freed, or the process gone.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fleetprof.profiles.model import Frame
from fleetprof_agent.bpfload.layout import shared, unpacker
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.adopting import AdoptingRuntime
from fleetprof_agent.runtimes.hotspot.compiled import Nmethod
from fleetprof_agent.runtimes.hotspot.jvm import Jvm
from fleetprof_agent.runtimes.hotspot.methods import JAVA, KnownMethods, Method, MethodReader
from fleetprof_agent.runtimes.interface import FrameNamer, Placement, RawFrames
from fleetprof_agent.worker.pending import Pending

UNREAD = Frame("[java]", JAVA, "[java]")

Code = Method | Sequence[Frame]
"""What an id stands for: an interpreted method, or the frames at one address."""

_RECORDS_PER_JOB = 64
_BYTES_PER_ID, _BYTES_PER_FRAME = 160, 220
_UNREAD = (UNREAD,)

unpack_record: Callable[[bytes], Any] = unpacker(shared.hotspot_record)


def read_code(memory: ProcessMemory, jvm: Jvm, methods: MethodReader, record: Any) -> Code:
    """Raises ReadError unless the JVM still has what BPF saw."""
    if record.kind == shared.HOTSPOT_STUB:
        return (jvm.stubs.frame_at(memory, record.address, record.blob + jvm.blobs.name),)
    if record.kind != shared.HOTSPOT_INTERPRETED:
        return Nmethod(memory, jvm, methods, record).frames()
    method, identity = methods.read(record.method)
    seen = (record.const_method, record.class_word, record.name_word)
    if any(then and then != now for then, now in zip(seen, identity, strict=True)):
        raise ReadError("a method has been unloaded")
    return method


@dataclass(eq=False)
class _Batch:
    """Records of one process. More join it until its job begins."""

    pid: int
    records: dict[int, Any] = field(default_factory=dict)


class Namer(FrameNamer):
    def __init__(self, runtime: AdoptingRuntime, known: KnownMethods) -> None:
        self._runtime, self._known = runtime, known
        self._lock = threading.RLock()
        self._codes: dict[int, Code] = {shared.HOTSPOT_UNREAD: _UNREAD, shared.HOTSPOT_HIDDEN: ()}
        self._frames: dict[Frame, Frame] = {}
        self._open: dict[int, _Batch] = {}
        self._jobs: dict[_Batch, Future[None]] = {}
        self._uncounted_bytes = 0

    def add_record(self, code_id: int, payload: bytes) -> int:
        """What a job's results take is counted with a later record."""
        if code_id in self._codes:
            return 0
        record = unpack_record(payload)
        with self._lock:
            if (batch := self._open.get(record.pid)) and len(batch.records) < _RECORDS_PER_JOB:
                batch.records[code_id] = record
            else:
                batch = self._open[record.pid] = _Batch(record.pid, {code_id: record})
                job = self._jobs[batch] = self._runtime.read(batch.pid, partial(self._read, batch))
                job.add_done_callback(lambda _: self._finish(batch))
            size, self._uncounted_bytes = self._uncounted_bytes, 0
        return _BYTES_PER_ID + size

    def prepare(self, image: ProcessImage, pending: Pending) -> None:
        with self._lock:
            jobs = [job for batch, job in self._jobs.items() if batch.pid == image.pid]
        for job in jobs:
            self._runtime.wait_for(job, pending)

    def is_final(self, words: Sequence[tuple[int, int]]) -> bool:
        """A later sample may bring a record that found no room."""
        return all(code_id in self._codes for code_id, _ in words)

    def frames(
        self, image: ProcessImage | None, words: Sequence[tuple[int, int]]
    ) -> list[list[Frame]]:
        """The words are an id, and the index of an interpreted method's bytecode."""
        codes = ((self._codes.get(code_id, _UNREAD), bytecode) for code_id, bytecode in words)
        return [
            [self._shared(code.frame_at(bytecode))] if isinstance(code, Method) else list(code)
            for code, bytecode in codes
        ]

    def place(
        self, image: ProcessImage | None, native: Sequence[Frame], is_whole: bool, raw: RawFrames
    ) -> Placement:
        runs = super().place(image, native, is_whole, raw).runs
        return Placement({at: run for at, run in runs.items() if at < len(native)})

    def _read(self, batch: _Batch, memory: ProcessMemory) -> None:
        self._close(batch)
        if not (jvm := self._runtime.state_of(batch.pid)):
            return
        methods, size = MethodReader(memory, jvm.methods, self._known), 0
        for code_id, record in batch.records.items():
            try:
                code = read_code(memory, jvm, methods, record)
            except ReadError:
                continue
            if isinstance(code, Method):
                self._codes[code_id], size = code, size + code.size_bytes
            else:
                self._codes[code_id], size = tuple(map(self._shared, code)), size + 8 * len(code)
        with self._lock:
            self._uncounted_bytes += size

    def _close(self, batch: _Batch) -> None:
        with self._lock:
            if self._open.get(batch.pid) is batch:
                del self._open[batch.pid]

    def _finish(self, batch: _Batch) -> None:
        """What could not be read now never can be."""
        with self._lock:
            self._close(batch)
            del self._jobs[batch]
            for code_id in batch.records:
                self._codes.setdefault(code_id, _UNREAD)

    def _shared(self, frame: Frame) -> Frame:
        """Many addresses have the same frames."""
        if (known := self._frames.get(frame)) is None:
            known = self._frames[frame] = frame
            self._uncounted_bytes += _BYTES_PER_FRAME + len(frame.name)
        return known
