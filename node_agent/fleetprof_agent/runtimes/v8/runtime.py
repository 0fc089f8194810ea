"""V8, as Node.js embeds it.

The worker finds a build's version and builtins. Adopting a process finds where its isolates put
their code. BPF then walks the frames in both, and the namer reads what they run.
"""

import os
import re
from ctypes import c_uint64
from typing import NamedTuple
from weakref import WeakValueDictionary

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import MapType
from fleetprof_agent.process.files import Identity
from fleetprof_agent.process.memory import ProcessMemory
from fleetprof_agent.runtimes.adopting import AdoptingRuntime
from fleetprof_agent.runtimes.adoption import Adoption, Found
from fleetprof_agent.runtimes.interface import FrameNamer
from fleetprof_agent.runtimes.probe import Probe, processes_map
from fleetprof_agent.runtimes.v8.builds import Build
from fleetprof_agent.runtimes.v8.layouts import LAYOUTS
from fleetprof_agent.runtimes.v8.namer import Namer
from fleetprof_agent.runtimes.v8.spaces import find_spaces, ranges_over, read_maps
from fleetprof_agent.worker.scheduler import JobScheduler

*_OLDER, _NEWEST = (str(layout.node) for layout in LAYOUTS.values())


class State(NamedTuple):
    build: Build
    path: str
    salt: int
    """Of its ids, so that they are its own."""


class V8(AdoptingRuntime):
    LANGUAGE = "JavaScript"
    SUPPORTED = f"Node.js {', '.join(_OLDER)} or {_NEWEST}, without pointer compression"
    LIBRARIES = re.compile(r"/(?:node|nodejs|libnode\.so[.\d]*)$")
    INSPECTION_VERSION = 2
    READS_LATE = True
    MAPS = (
        processes_map("v8_processes", shared.v8_process),
        ("v8_walk", MapType.PERCPU_ARRAY, 1, shared.v8_walk),
        ("v8_sites", MapType.ARRAY, shared.V8_SITES_KEPT, shared.v8_site),
        ("v8_known_ids", MapType.ARRAY, shared.V8_IDS_KEPT, c_uint64),
    )

    def __init__(self, scheduler: JobScheduler, probe: Probe) -> None:
        super().__init__(scheduler, probe)
        self._builds = WeakValueDictionary[Identity | None, Build]()

    def adopt(self, memory: ProcessMemory, found: Found) -> Adoption:
        state = found.previous or State(
            self._build_of(found), found.binary.path, int.from_bytes(os.urandom(8), "little")
        )
        build, pid = state.build, found.image.pid
        builtins = found.bias + build.builtins_start
        spaces = find_spaces(read_maps(pid), memory, build, builtins)
        process = shared.v8_process(build.for_kernel(pid, state.salt, found.bias))
        process.spaces[: len(spaces)] = [
            shared.v8_space(start, end - start, copy - start) for start, end, copy in spaces
        ]
        ranges = ranges_over(spaces, shared.MAX_CODE_RANGES - 1)
        return Adoption(process, [*ranges, (builtins, builtins + build.builtins_bytes)], state)

    def new_namer(self) -> FrameNamer:
        return Namer(self)

    def _build_of(self, found: Found) -> Build:
        build = self._builds.get(found.binary.identity) or Build(found.build)
        self._builds[found.binary.identity] = build
        return build


RUNTIME = V8
