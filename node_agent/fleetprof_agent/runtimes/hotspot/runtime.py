"""Gives BPF each JVM's code cache to unwind, with the offsets that the JVM itself states.

It needs no flag and no agent in the JVM. `jvm.py` reads what is the same for a JVM's whole life,
and `namer.py` what it compiles and loads later.
"""

import re
from pathlib import Path

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import MapType
from fleetprof_agent.process.memory import ProcessMemory
from fleetprof_agent.runtimes.adopting import AdoptingRuntime
from fleetprof_agent.runtimes.adoption import Adoption, Found
from fleetprof_agent.runtimes.hotspot.jvm import Jvm
from fleetprof_agent.runtimes.hotspot.layout import VERSIONS
from fleetprof_agent.runtimes.hotspot.methods import KnownMethods
from fleetprof_agent.runtimes.hotspot.namer import Namer
from fleetprof_agent.runtimes.interface import FrameNamer
from fleetprof_agent.runtimes.probe import Probe, processes_map
from fleetprof_agent.worker.scheduler import JobScheduler

_USUAL_PLACES = ("lib/server", "jre/lib/amd64/server", "lib/amd64/server")


class HotSpot(AdoptingRuntime):
    LANGUAGE = "Java"
    SUPPORTED = f"HotSpot, from Java {VERSIONS[0]} to {VERSIONS[-1]}"
    LIBRARIES = re.compile(r"/libjvm\.so")
    INSPECTION_VERSION = 2
    READS_LATE = True
    MAPS = (
        processes_map("hotspot_processes", shared.hotspot_vm),
        ("hotspot_walk", MapType.PERCPU_ARRAY, 1, shared.hotspot_walk),
        ("hotspot_memos", MapType.ARRAY, shared.HOTSPOT_MEMOS, shared.hotspot_memo),
    )

    def __init__(self, scheduler: JobScheduler, probe: Probe) -> None:
        super().__init__(scheduler, probe)
        self._known = KnownMethods()

    def adopt(self, memory: ProcessMemory, found: Found) -> Adoption:
        symbols = {name: found.bias + address for name, address in found.build.items()}
        jvm: Jvm = found.previous or Jvm(memory, symbols)
        return Adoption(jvm.vm, [(jvm.vm.code_start, jvm.vm.code_start + jvm.vm.code_bytes)], jvm)

    def libraries_of(self, program: Path) -> list[Path]:
        """A JDK's programs load the JVM by themselves."""
        home = program.parent.parent
        return [path for each in _USUAL_PLACES if (path := home / each / "libjvm.so").is_file()]

    def new_namer(self) -> FrameNamer:
        return Namer(self, self._known)

    def review(self, is_sampling: bool) -> None:
        super().review(is_sampling)
        if not is_sampling:
            self._known.clear()


RUNTIME = HotSpot
