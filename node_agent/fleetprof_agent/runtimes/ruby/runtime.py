"""Tells bpf/runtimes/ruby.c of each Ruby process, and places the frames that it has read.

The worker finds the parts of the VM in its file. The process is read once, for where its loader
has put them. BPF sends each function's names itself, so a process that has exited is still named.
"""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from fleetprof.profiles.model import Frame
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import MapType
from fleetprof_agent.process.mappings import ProcessImage, is_generated
from fleetprof_agent.process.memory import ProcessMemory
from fleetprof_agent.runtimes.adopting import AdoptingRuntime
from fleetprof_agent.runtimes.adoption import Adoption, Found, NotReadyError, UnsupportedError
from fleetprof_agent.runtimes.interface import FrameNamer, Placement, RawFrames
from fleetprof_agent.runtimes.probe import processes_map
from fleetprof_agent.runtimes.ruby.builds import Access, Build
from fleetprof_agent.runtimes.ruby.functions import Functions
from fleetprof_agent.runtimes.ruby.heap import Heap
from fleetprof_agent.runtimes.ruby.layouts import LAYOUTS, SHAPE_LISTS
from fleetprof_agent.runtimes.ruby.placement import is_compiled, loops_in, place
from fleetprof_agent.unwind.ranges import Range

# No compiler reserves more, since its code must reach all of itself with 32-bit jumps.
_MAX_COMPILED_BYTES = 2 << 30
_FIRST_WITH_ZJIT = "4.0"


class Ruby(AdoptingRuntime):
    LANGUAGE = "Ruby"
    SUPPORTED = f"a release of Ruby {min(LAYOUTS)} to {max(LAYOUTS)}"
    LIBRARIES = re.compile(r"/(?:lib)?ruby[^/]*$")
    READS_LATE = True  # Only to lead a walk through compiled code. The frames are read at the tick.
    MAPS = (
        processes_map("ruby_processes", shared.ruby_process),
        ("ruby_walk", MapType.PERCPU_ARRAY, 1, shared.ruby_walk),
        ("ruby_recent", MapType.PERCPU_ARRAY, shared.RUBY_RECENT_FRAMES, shared.ruby_recent_frame),
    )

    def adopt(self, memory: ProcessMemory, found: Found) -> Adoption:
        if what := found.build.get("unsupported"):
            raise UnsupportedError(what)
        process = found.previous or read_process(memory, Build.unpack(found.build), found.bias)
        return Adoption(process, compiled_code(found.image), state=process)

    def new_namer(self) -> FrameNamer:
        return _Namer(self)


def read_process(memory: ProcessMemory, build: Build, bias: int) -> Any:
    """A struct ruby_process."""
    layout = LAYOUTS[build.series]
    heap = Heap(memory, layout)
    if not (object_class := memory.number(bias + build.object_class)):
        raise NotReadyError("its VM has not started")
    process = shared.ruby_process(
        **layout._asdict(),
        has_zjit=build.series >= _FIRST_WITH_ZJIT,
        code_start=bias + build.code.start,
        code_bytes=len(build.code),
    )
    process.context_block, process.context_offset = place_of_context(memory, build, bias)
    tables = (bias + each for each in build.symbol_tables)
    process.symbols = next(filter(heap.is_symbol_table, tables), 0)
    if not process.symbols:
        raise NotReadyError(f"the symbols of Ruby {build.version} were not found")
    if not layout.class_name:
        names = b"__classpath__", b"__attached__"
        process.name_id, process.attached_id = heap.ids_of(process.symbols, *names)
    elif heap.string(memory.number(object_class + layout.class_name)) != b"Object":
        raise UnsupportedError(f"a build of Ruby {build.version} with an unknown layout")
    if offset := SHAPE_LISTS.get(build.series):
        process.shapes = memory.number(memory.number(bias + build.vm) + offset)
        if not process.shapes:
            raise NotReadyError("its classes have no shapes yet")
    return process


def place_of_context(memory: ProcessMemory, build: Build, bias: int) -> tuple[int, int]:
    access, slot, offset = build.context
    slot += bias
    if access is Access.FIXED:
        return 0, offset
    if access is Access.OFFSET:
        return 0, memory.number(slot, signed=True)
    if access is Access.DESCRIPTOR and (slot := memory.number(slot + 8, signed=True)) < 0:
        return 0, slot
    # glibc keeps a second word with each block's address.
    entry_bytes = 16 if build.has_glibc else 8
    return memory.number(slot) * entry_bytes, memory.number(slot + 8) + offset


def compiled_code(image: ProcessImage) -> list[Range]:
    """A compiler fills its region from the start, so each range reaches up to the next file."""
    groups = [
        (generated, next(it).start) for generated, it in groupby(image.mappings, is_generated)
    ]
    ends = [start for _, start in groups[1:]] + [1 << 64]
    return [
        (start, min(end, start + _MAX_COMPILED_BYTES))
        for (generated, start), end in zip(groups, ends, strict=False)
        if generated
    ]


class _Namer(Functions):
    def __init__(self, runtime: Ruby) -> None:
        super().__init__()
        self._runtime = runtime

    def place(
        self, image: ProcessImage | None, native: Sequence[Frame], is_whole: bool, raw: RawFrames
    ) -> Placement:
        found = self._runtime.found_in(image) if image else None
        build = _build_of(found) if found else None
        loops = list(loops_in(native, found.binary.path, build)) if found and build else []
        flags = [position >> 32 for _, position in raw.words]
        words = list(raw.words)
        if loops and is_compiled(native[loops[0].start]):
            words[0] = self.without_stale_line(words[0], is_running=loops[0].start == 0)
        placement = place(loops, native, is_whole, self.frames(image, words), flags)
        # A later image of the process may have Ruby's file.
        return placement._replace(is_final=bool(found or not image))


def _build_of(found: Found) -> Build | None:
    try:
        return Build.unpack(found.build)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


RUNTIME = Ruby
