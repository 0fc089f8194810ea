"""Declares the metrics that are made when they are scraped, for the manual to list as well."""

from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

Family = CounterMetricFamily | GaugeMetricFamily


class MetricTable(NamedTuple):
    prefix: str
    metrics: dict[str, tuple[str, ...]]
    """Each name's help text, and then its own labels. A name that ends in _total is a counter's."""
    labels: tuple[str, ...] = ()
    """Those that all of the metrics have, before their own."""

    def family(self, name: str) -> Family:
        meaning, *labels = self.metrics[name]
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        return kind(self.prefix + name, meaning, labels=[*self.labels, *labels])

    def single(self, name: str, value: float) -> Family:
        family = self.family(name)
        family.add_metric([], value)
        return family

    def by_label(self, name: str, values: Mapping[str, float]) -> Family:
        family = self.family(name)
        for label, value in values.items():
            family.add_metric([label], value)
        return family
