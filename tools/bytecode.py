"""Compiles the BPF programs once, for all the agents that the tests start, and for the guest."""

from fleetprof_agent.bpfload.btf import OFFSET_NAMES, SWITCH_OFFSET_NAMES
from fleetprof_agent.bpfload.compiler import CACHE_VARIABLE, compiled
from fleetprof_agent.bpfload.linker import HOST_CONSTANTS, NAMESPACE_CONSTANTS
from fleetprof_agent.worker.disk import DiskCache
from tools import host


def environment() -> dict[str, str]:
    return {CACHE_VARIABLE: str(host.cache_folder() / "programs")}


def compile_all() -> None:
    disk = DiskCache(host.cache_folder() / "programs")
    full = (*HOST_CONSTANTS, *OFFSET_NAMES)
    for namespace in ((), NAMESPACE_CONSTANTS):
        compiled("oncpu.c", (*HOST_CONSTANTS, *namespace), disk)
        compiled("oncpu.c", (*full, *namespace), disk)
        compiled("cpython.c", (*full, *namespace), disk)
        compiled("offcpu.c", (*full, *SWITCH_OFFSET_NAMES, *namespace), disk)
