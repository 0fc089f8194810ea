"""One destination's running counts, and the metrics that are made of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client.core import Metric

from fleetprof.daemon.metrics import MetricTable

_METRICS = MetricTable(
    "fleetprof_agent_export_",
    {
        "accepted_profiles_total": ("Profiles that a destination has taken.",),
        "given_up_profiles_total": ("Profiles that will never reach it.",),
        "sent_bytes_total": ("The size of the requests that it took whole, as queued.",),
        "queue_bytes": ("Memory held by the requests that wait for it.",),
        "queue_limit_bytes": ("Its maxQueueSize.",),
        "behind_seconds": ("The age of the oldest stored profile that it lacks.",),
        "failures_total": ("Attempts that failed, whether or not they were retried.", "reason"),
    },
    labels=("destination",),
)


class Tally(NamedTuple):
    destination: str
    accepted_profiles: int
    given_up_profiles: int
    sent_bytes: int
    failures: Mapping[str, int]
    queue_bytes: int
    queue_limit_bytes: int
    behind_seconds: float


def metrics_of(tallies: Sequence[Tally]) -> Iterator[Metric]:
    for name in _METRICS.metrics:
        family = _METRICS.family(name)
        for tally in tallies:
            if name == "failures_total":
                for reason, count in tally.failures.items():
                    family.add_metric([tally.destination, reason], count)
            else:
                family.add_metric([tally.destination], getattr(tally, name.removesuffix("_total")))
        yield family
