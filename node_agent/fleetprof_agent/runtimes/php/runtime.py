"""Tells bpf/runtimes/php.c of each PHP process, and names the frames that it has read.

The file alone says where the chain of frames begins. So one adoption serves FPM's workers, and any
later process of the same program, from their first sample. Only generated code takes a look at the
process itself. Names are copied in the sample, since the next request reuses their memory.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fleetprof.profiles.model import Frame
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import MapType
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.memory import ProcessMemory
from fleetprof_agent.runtimes.adopting import AdoptingRuntime
from fleetprof_agent.runtimes.adoption import Adoption, Found, UnsupportedError
from fleetprof_agent.runtimes.interface import FrameNamer, Placement, RawFrames
from fleetprof_agent.runtimes.php.builds import Build, Range, Vm, unpack_build
from fleetprof_agent.runtimes.php.functions import Functions
from fleetprof_agent.runtimes.php.generated import JitBuffer, JitBuffers, is_generated, ranges_of
from fleetprof_agent.runtimes.php.layouts import SERIES
from fleetprof_agent.runtimes.php.placement import place
from fleetprof_agent.runtimes.probe import Probe, processes_map
from fleetprof_agent.worker.scheduler import JobScheduler

# One more than the places of r15 and r13 in struct registers.
_OPLINE_REGISTERS: dict[int, int] = {Vm.CALL: 0, Vm.HYBRID: 1, Vm.TAIL_CALL: 3}


class _State(NamedTuple):
    build: Build
    buffer: JitBuffer | None


class Php(AdoptingRuntime):
    LANGUAGE = "PHP"
    SUPPORTED = f"a release of PHP {min(SERIES)} to {max(SERIES)}"
    LIBRARIES = re.compile(r"/(?:lib|ls)?php[^/]*$")
    MAPS = (
        processes_map("php_processes", shared.php_process),
        ("php_walk", MapType.PERCPU_ARRAY, 1, shared.php_walk),
        ("php_calls", MapType.ARRAY, shared.PHP_KNOWN_CALLS, shared.php_known_call),
    )
    INSPECTION_VERSION = 2
    READS_LATE = True  # Only to lead a walk through generated code. The chain is read at the tick.

    def __init__(self, scheduler: JobScheduler, probe: Probe) -> None:
        super().__init__(scheduler, probe)
        self._buffers = JitBuffers()

    def adopt(self, memory: ProcessMemory, found: Found) -> Adoption:
        build = supported(unpack_build(found.build))
        buffer = found.previous.buffer if found.previous else None
        buffer = buffer or self._buffers.of(memory, found.image)
        files = (each.binary for each in found.image.mappings if not is_generated(each))
        return Adoption(
            process_entry(build, found.bias, buffer),
            ranges_of(found.image, buffer),
            _State(build, buffer),
            is_portable=next(files, None) is found.binary,
        )

    def new_namer(self) -> FrameNamer:
        return _Namer(self)


def supported(build: Build) -> Build:
    name = f"PHP {build.version}" if build.version else "an unknown version of PHP"
    if build.series not in SERIES:
        raise UnsupportedError(name)
    if build.api != SERIES[build.series].api or not (build.globals and build.sapi_globals):
        raise UnsupportedError(f"a build of {name} with an unknown layout")
    if build.vm not in _OPLINE_REGISTERS:
        raise UnsupportedError(f"a build of {name} with an unknown VM")
    return build


def process_entry(build: Build, bias: int, buffer: JitBuffer | None) -> Any:
    """A struct php_process."""

    def code(extent: Range, shift: int = 0) -> Any:
        return shared.php_code(extent[0] + shift, extent[1] - extent[0])

    buffer = buffer or JitBuffer()
    jit = shared.php_jit(code(buffer.code), code(buffer.exit), buffer.exit_frame_bytes)
    callers: Sequence[Range] = [build.loop]
    jit.loop_frame_bytes = 8
    if build.vm == Vm.HYBRID:
        jit.loop, jit.loop_frame_bytes = build.loop_body + bias + 1, build.loop_frame_bytes
        callers = build.loop_callers if build.loop_frame_bytes else ()
    for at, caller in enumerate(callers):
        jit.callers[at] = code(caller, bias)
    return shared.php_process(
        globals=build.globals + bias,
        sapi_globals=build.sapi_globals + bias,
        is_thread_safe=build.is_thread_safe,
        opline_register=_OPLINE_REGISTERS[build.vm],
        layout=shared.php_layout(**SERIES[build.series].layout._asdict()),
        jit=jit,
    )


class _Namer(Functions):
    def __init__(self, runtime: Php) -> None:
        super().__init__()
        self._runtime = runtime

    def place(
        self, image: ProcessImage | None, native: Sequence[Frame], is_whole: bool, raw: RawFrames
    ) -> Placement:
        found = self._runtime.found_in(image) if image else None
        state = self._runtime.state_of(image) if image else None
        php = (found.binary.path, state.build) if found and state else None
        placement = place(self, php, native, is_whole, raw)
        return placement._replace(is_final=bool(php or not image))


RUNTIME = Php
