"""All registered runtimes as one, which is how the rest of the agent sees them."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.process.binaries import Binary
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.runtimes import modules_named, recognition
from fleetprof_agent.runtimes.adopting import AdoptingRuntime
from fleetprof_agent.runtimes.inspections import Inspections
from fleetprof_agent.runtimes.interface import FrameNamer, Placement, RawFrames, Runtime
from fleetprof_agent.runtimes.probe import Probe
from fleetprof_agent.runtimes.recognition import Recognised
from fleetprof_agent.symbols.generated import CodeNames, GeneratedCode, Sampled
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.unwind.late.live_pages import Read
from fleetprof_agent.unwind.ranges import CodeRanges
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler

_TAG_MASK, _PLACE_SHIFT = 0xFFFF, 32


class Runtimes(GeneratedCode):
    """Where several could answer, the one that was registered first does."""

    def __init__(self, scheduler: JobScheduler, meter: Meter) -> None:
        self.by_name: dict[str, Runtime] = {}
        self.binaries = scheduler.binaries
        self._keeping: set[object] = set()
        tags = count(1)
        for name, module in modules_named("runtime"):
            kind = module.RUNTIME
            layouts = kind.LAYOUTS if kind.IS_IN_HEAP else None
            probe = Probe(name, next(tags) if kind.MAPS else 0, kind.MAPS, meter, layouts)
            self.by_name[name] = kind(scheduler, probe)
        self._all = list(self.by_name.values())
        self._adopting = {
            name: each for name, each in self.by_name.items() if isinstance(each, AdoptingRuntime)
        }
        versions = {name: each.INSPECTION_VERSION for name, each in self._adopting.items()}
        patterns = [each.LIBRARIES.pattern for each in self._adopting.values()]
        self.libraries = re.compile("|".join(patterns))
        self.inspection = recognition.job_kind(versions)
        self._inspections = Inspections(
            scheduler,
            self.inspection,
            self.libraries,
            recognition.unpack,
            self._take,
        )

    @property
    def map_bytes(self) -> int:
        return sum(each.probe.map_bytes for each in self._all)

    def attach(self, programs: Programs, ranges: CodeRanges) -> None:
        """Call once the sampler's programs are loaded, before anything is sampled."""
        for each in self._all:
            each.probe.attach(programs, ranges)

    def new_table(self) -> "RuntimeTable":
        return RuntimeTable(self)

    def note_process(self, key: ProcessKey, image: ProcessImage) -> None:
        self.recognise(key, image)
        for each in self._all:
            each.note_process(key, image)

    def recognise(self, key: ProcessKey, image: ProcessImage) -> None:
        """Starts to find out which runtime must adopt it, if any."""
        self._inspections.note(key, image)

    def libraries_of(self, files: Iterable[str]) -> list[str]:
        found = (it.libraries_of(Path(file)) for it in self._adopting.values() for file in files)
        return [os.path.realpath(path) for paths in found for path in paths]

    def awaited(self, image: ProcessImage) -> Future[None] | None:
        """What must end before the kernel can read all of the process's frames."""
        if coming := self._inspections.coming(image):
            return coming
        decisions = filter(None, (each.decided(image) for each in self._adopting.values()))
        return next((each for each in decisions if not each.done()), None)

    def may_get_frames(self, image: ProcessImage) -> bool:
        """Whether it shows signs of a runtime, which has yet to adopt it."""
        is_found = any(each in image.runtime_state for each in self._adopting.values())
        return (is_found or image.has_generated_code) and bool(self.awaited(image))

    def live_reader(self, image: ProcessImage) -> Read | None:
        """For a process whose stacks can be unwound late only with more of its memory."""
        owner = next((each for each in self._adopting.values() if each.reads_late(image)), None)
        return partial(owner.read, image) if owner else None

    @contextlib.contextmanager
    def keeping_processes(self) -> Iterator[None]:
        """For a policy that is about to start."""
        self._keeping.add(token := object())
        try:
            yield
        finally:
            self._keeping.discard(token)

    def wait_for_files(self, image: ProcessImage, pending: Pending) -> None:
        """Until it is known which runtime the process has."""
        self._inspections.wait_for(image, pending)

    def review(self, is_sampling: bool) -> None:
        is_sampling |= bool(self._keeping)
        self._inspections.review(is_sampling)
        for each in self._all:
            each.review(is_sampling)

    def close(self) -> None:
        for each in self._all:
            each.probe.close()

    def has_compiler(self, image: ProcessImage) -> bool:
        return any(each.has_compiler(image) for each in self._all)

    def is_reserved(self, image: ProcessImage, address: int) -> bool:
        return any(each.is_reserved(image, address) for each in self._all)

    def request_names(self, images: Collection[ProcessImage], pending: Pending) -> None:
        for each in self._all:
            each.request_names(images, pending)

    def names_of(self, image: ProcessImage, sampled: Sampled) -> CodeNames | None:
        return next(filter(None, (each.names_of(image, sampled) for each in self._all)), None)

    def why_unnamed(self, image: ProcessImage, policy: str) -> Problem | None:
        return next(filter(None, (each.why_unnamed(image, policy) for each in self._all)), None)

    def _take(
        self, key: ProcessKey, image: ProcessImage, binary: Binary, file: Recognised | None
    ) -> None:
        if file and (runtime := self._adopting.get(file.runtime)):
            runtime.adopter.take(key, image, binary, file)


class RuntimeTable:
    """The runtimes' part of one table of stacks. What they were sent goes when that table does."""

    def __init__(self, node: Runtimes) -> None:
        self.node, self._runtimes = node, node.by_name.values()
        self._namers = {it.probe.tag: namer for it in self._runtimes if (namer := it.new_namer())}

    def note_process(self, header: Any, image: ProcessImage) -> None:
        key = ProcessKey(header.pid, header.start_ns, header.exec_count, header.start_stack)
        self.node.note_process(key, image)

    def add_record(self, tag: int, record_id: int, payload: bytes) -> int:
        return self._namers[tag].add_record(record_id, payload)

    def problems_of(self, image: ProcessImage) -> list[Problem]:
        return [problem for each in self._runtimes if (problem := each.problem_of(image))]

    def namers_of(self, words: Sequence[int]) -> list[FrameNamer]:
        """Those that have frames among these."""
        tags = {head & _TAG_MASK for head in words[::3]}
        return [namer for tag, namer in self._namers.items() if tag in tags]

    def interleave(
        self, image: ProcessImage | None, frames: Sequence[Frame], words: Sequence[int]
    ) -> tuple[tuple[Frame, ...], bool]:
        """Puts the runtimes' frames among a stack's user frames, and says if their names are final.

        `words` has three for each frame: struct runtime_frame.
        """
        marker = frames[-1] if frames and frames[-1].kind is FrameKind.MARKER else None
        native = frames[:-1] if marker else frames
        heads, pairs = words[::3], list(zip(words[1::3], words[2::3], strict=True))
        placements, is_final = [], True
        for tag, namer in self._namers.items():
            places = [head >> _PLACE_SHIFT for head in heads if head & _TAG_MASK == tag]
            if not places:
                continue
            own = pairs
            if len(places) < len(heads):
                own = [
                    pair for head, pair in zip(heads, pairs, strict=True) if head & _TAG_MASK == tag
                ]
            # First, since a record may come while the frames are being named.
            is_final = is_final and namer.is_final(own)
            placements.append(namer.place(image, native, not marker, RawFrames(places, own)))
        is_final = is_final and all(each.is_final for each in placements)
        return merge(native, marker, placements), is_final


def merge(
    native: Sequence[Frame], marker: Frame | None, placements: Iterable[Placement]
) -> tuple[Frame, ...]:
    runs: dict[int, list[Frame]] = {}
    end = len(native)
    for each in placements:
        for at, run in each.runs.items():
            runs.setdefault(min(at, len(native)), []).extend(run)
        end, marker = min(end, end if each.end is None else each.end), each.marker or marker
    merged: list[Frame] = []
    taken = 0
    for at in sorted(runs):
        if at < end or end == len(native):
            merged += native[taken:at]
            merged += runs[at]
            taken = at + 1
    return (*merged, *native[taken:end], *((marker,) if marker else ()))
