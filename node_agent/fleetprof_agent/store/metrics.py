"""The store's Prometheus metrics. Making them never waits for the disk."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from fleetprof.api.protocol import FetchFailure, GapReason
from fleetprof.daemon.metrics import MetricTable
from fleetprof_agent.store.compaction import Compactor
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.store.queries import Queries

_METRICS = MetricTable(
    "fleetprof_agent_window_",
    {
        "bytes": ("Disk that stored profiles take, as of the last minute.",),
        "ceiling_bytes": ("Disk that they may take.",),
        "files": ("Stored profiles.",),
        "oldest_age_seconds": ("How far back the oldest reaches.",),
        "merges_total": ("Files made by merging.",),
        "discarded_files_total": (
            "Files removed before their time: Evicted, DiskFull, Corrupt or Removed.",
            "reason",
        ),
        "queries_total": ("The operator's queries: Answered, Cancelled, or why not.", "outcome"),
        "cpu_seconds_total": ("CPU time of the store's child processes: merge or query.", "work"),
    },
)


class StoreMetrics(Collector):
    def __init__(self, store: ProfileStore, compactor: Compactor, queries: Queries) -> None:
        self._store, self._compactor, self._queries = store, compactor, queries

    def collect(self) -> Iterator[Metric]:
        store, compactor, queries = self._store, self._compactor, self._queries
        yield _METRICS.single("bytes", store.usage.used_bytes)
        yield _METRICS.single("ceiling_bytes", store.folders.max_bytes)
        yield _METRICS.single("files", store.usage.files)
        yield _METRICS.single("oldest_age_seconds", store.usage.oldest_age_s)
        yield _METRICS.single("merges_total", compactor.merges)
        reasons = (GapReason.EVICTED, GapReason.DISK_FULL, GapReason.CORRUPT, GapReason.REMOVED)
        discarded = {each.value: store.evictor.discarded[each] for each in reasons}
        yield _METRICS.by_label("discarded_files_total", discarded)
        outcomes = {
            str(key): queries.outcomes[key] for key in ("Answered", "Cancelled", *FetchFailure)
        }
        yield _METRICS.by_label("queries_total", outcomes)
        cpu_s = {"merge": compactor.cpu_ns / 1e9, "query": queries.cpu_ns / 1e9}
        yield _METRICS.by_label("cpu_seconds_total", cpu_s)
