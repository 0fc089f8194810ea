"""The window's Prometheus metrics. Making them never waits for the disk."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fleetprof.api.protocol import FetchFailure, GapReason
from fleetprof_agent.store.maintenance import Maintenance
from fleetprof_agent.store.queries import Queries

_PREFIX = "fleetprof_agent_window_"


class WindowMetrics(Collector):
    def __init__(self, keeper: Maintenance, queries: Queries) -> None:
        self._keeper, self._queries = keeper, queries

    def collect(self) -> Iterator[Metric]:
        keeper, queries, window = self._keeper, self._queries, self._keeper.window
        for name, meaning, value in (
            ("bytes", "Disk that stored profiles take.", window.figures.used_bytes),
            ("ceiling_bytes", "Disk that they may take.", window.max_bytes),
            ("files", "Stored profiles.", window.figures.files),
            ("oldest_age_seconds", "How far back the oldest reaches.", window.figures.oldest_age_s),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)
        yield CounterMetricFamily(f"{_PREFIX}merges", "Files made by merging.", keeper.merges)
        reasons = (GapReason.EVICTED, GapReason.DISK_FULL, GapReason.CORRUPT, GapReason.REMOVED)
        discarded = {each.value: window.discarded[each] for each in reasons}
        yield _counter("discarded_files", "Files removed before their time.", "reason", discarded)
        outcomes = {
            str(key): queries.outcomes[key] for key in ("Answered", "Cancelled", *FetchFailure)
        }
        yield _counter("queries", "The operator's queries.", "outcome", outcomes)
        cpu_s = {"merge": keeper.merge_cpu_ns / 1e9, "query": queries.cpu_ns / 1e9}
        yield _counter("cpu_seconds", "CPU time of the window's child processes.", "work", cpu_s)


def _counter(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(_PREFIX + name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
