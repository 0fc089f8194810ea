"""Compiles the BPF programs once, for all the agents that the tests start, and for the guest."""

from fleetprof_agent.preparation.disk import DiskCache
from fleetprof_agent.sampling.btf import OFFSET_NAMES, SWITCH_OFFSET_NAMES
from fleetprof_agent.sampling.compiler import CACHE_VARIABLE, compiled
from fleetprof_agent.sampling.linker import HOST_CONSTANTS, NAMESPACE_CONSTANTS
from tools import host


def environment() -> dict[str, str]:
    return {CACHE_VARIABLE: str(host.cache_folder() / "programs")}


def compile_all() -> None:
    disk = DiskCache(host.cache_folder() / "programs")
    full = (*HOST_CONSTANTS, *OFFSET_NAMES)
    for constants in (full, (*full, *NAMESPACE_CONSTANTS), HOST_CONSTANTS):
        compiled("oncpu.c", constants, disk)
    compiled("cpython.c", full, disk)
    compiled("offcpu.c", (*full, *SWITCH_OFFSET_NAMES), disk)
