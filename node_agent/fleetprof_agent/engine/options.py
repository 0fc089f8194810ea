"""How the engine is set up."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from fleetprof_agent.symbols.debug_files import DebugSources
from fleetprof_agent.system.pacing import Pace
from fleetprof_agent.targets.pods.feed import PodFeed
from fleetprof_agent.worker.disk import DiskCache

if TYPE_CHECKING:
    from fleetprof_agent.export.exporter import ExportOptions


@dataclass(frozen=True)
class Options:
    cgroup_root: str | None = None
    max_map_bytes: int = 64 << 20
    max_node_tax: float = 0.05
    speaks_for_node: bool = True
    """False where targets mean what this process sees, in whatever namespaces it is."""
    pod_feed: PodFeed | None = None
    """The engine starts and stops it."""
    excluded_namespaces: frozenset[str] = frozenset()
    disk_cache: DiskCache | None = None
    debug_sources: DebugSources | None = None
    preparation_pace: Pace | None = None
    """In place of the pace that holds the ceiling and the budgets."""
    command_files: tuple[str, ...] = ()
    """The program and the libraries of a command that will run once sampling has begun."""
    export: "ExportOptions | None" = None
