"""Both daemons' metrics, from their declarations, and the example alerts."""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

import fleetprof_agent
from fleetprof.daemon.metrics import MetricTable
from fleetprof_operator.fetch.audit import Audit
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.status.policy_metrics import PolicyMetrics
from tools import host
from tools.reference.markdown import code, table

Row = tuple[str, str, str, str]


def _row(family: object, labelled: object) -> Row:
    """prometheus_client tells the names of labels only privately."""
    name, kind, meaning = (vars(family)[key] for key in ("name", "type", "documentation"))
    labels = ", ".join(map(code, getattr(labelled, "_labelnames", ())))
    return code(name + "_total" * (kind == "counter")), kind, labels, meaning


def _operator_rows() -> Iterator[Row]:
    registry = Metrics().registry
    Audit(registry)
    PolicyMetrics(registry)
    for collector in registry._collector_to_names:
        for family in collector.collect():
            if family.name.startswith("fleetprof_"):
                yield _row(family, collector if hasattr(collector, "_labelnames") else family)


def _agent_rows() -> Iterator[Row]:
    package = Path(fleetprof_agent.__file__).parent
    for path in package.rglob("*.py"):
        if f"{MetricTable.__name__}(" in path.read_text(encoding="utf-8"):
            parts = path.relative_to(package.parent).with_suffix("").parts
            for found in vars(importlib.import_module(".".join(parts))).values():
                if isinstance(found, MetricTable):
                    yield from (_row(each, each) for each in map(found.family, found.metrics))


def _alert_rows() -> Iterator[Row]:
    rules = yaml.safe_load((host.CHECKOUT / "examples/alerts/rules.yaml").read_bytes())
    for rule in (rule for group in rules["groups"] for rule in group["rules"]):
        summary = re.sub(r"\{\{ with .*? end \}\}", "", rule["annotations"]["summary"])
        summary = re.sub(r"\{\{ \$(?:labels\.)?(\w+).*?\}\}", lambda m: m[1].upper(), summary)
        yield code(rule["alert"]), rule.get("for", ""), rule["labels"]["severity"], summary


def page() -> Iterator[str]:
    yield "# Metrics and alerts"
    yield "[Monitoring](../monitoring.md) says how to scrape and aggregate them."
    for title, rows in (("The operator", _operator_rows()), ("The agent", _agent_rows())):
        yield f"## {title}"
        yield table(("metric", "type", "labels", "meaning"), sorted(rows))
    yield "## Alerts"
    yield table(("alert", "for", "severity", "summary"), _alert_rows())
