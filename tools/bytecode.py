"""Compiles the BPF programs once, for all the agents that the tests start, and for the guest."""

from fleetprof_agent.bpfload.btf import OFFSET_NAMES
from fleetprof_agent.bpfload.compiler import CACHE_VARIABLE, compiled
from fleetprof_agent.bpfload.programs import (
    HOST_CONSTANTS,
    NAMESPACE_CONSTANTS,
    STACK_SOURCES,
    collector_sources,
    runtime_sources,
)
from fleetprof_agent.collectors.offcpu.hook import SWITCH_OFFSET_NAMES
from fleetprof_agent.runtimes import modules_named
from fleetprof_agent.worker.disk import DiskCache
from tools import host


def environment() -> dict[str, str]:
    return {CACHE_VARIABLE: str(host.cache_folder() / "programs")}


def compile_all() -> None:
    disk = DiskCache(host.cache_folder() / "programs")
    full = (*HOST_CONSTANTS, *OFFSET_NAMES)
    for namespace in ((), NAMESPACE_CONSTANTS):
        compiled(("collectors/oncpu.c", *STACK_SOURCES), (*HOST_CONSTANTS, *namespace), disk)
        compiled(("collectors/oncpu.c", *STACK_SOURCES), (*full, *namespace), disk)
        for name, module in modules_named("runtime"):
            if module.RUNTIME.MAPS:
                sources = runtime_sources(name, module.RUNTIME.IS_IN_HEAP)
                compiled(sources, (*full, *namespace), disk)
        compiled(collector_sources("offcpu"), (*full, *SWITCH_OFFSET_NAMES, *namespace), disk)
