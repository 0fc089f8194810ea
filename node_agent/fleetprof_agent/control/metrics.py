"""The agent's Prometheus metrics, made from its latest snapshot when they are asked for."""

from collections.abc import Callable, Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec
from fleetprof.base.short_names import short_name
from fleetprof.daemon.metrics import MetricTable
from fleetprof.profiles.kinds import DEFAULT_KIND
from fleetprof.verdict.figures import cpu_tax, ledger_of, target_slowdown
from fleetprof.verdict.quality import shares_of
from fleetprof_agent.collectors.registry import COLLECTORS
from fleetprof_agent.engine.snapshot import PolicyFacts, Snapshot

_MAX_LABEL_LENGTH = 63
_OF_KINDS = [collector.metrics for collector in COLLECTORS.values()]
_NODE_GAUGES = {name: gauge for each in _OF_KINDS for name, gauge in each.node.items()}
_POLICY_GAUGES = {name: gauge for each in _OF_KINDS for name, gauge in each.policy.items()}
_NODE_METRICS = MetricTable(
    "fleetprof_agent_",
    {
        "connected": ("1 while the stream to the operator is up.",),
        "node_cpu_tax_ratio": ("All that profiling costs the node, as a share of its CPU.",),
        "node_cpu_tax_ceiling_ratio": ("The ceiling on that share.",),
        "tick_cost_seconds": ("What one timer interrupt costs.",),
        **{name: (meaning,) for name, (_, meaning) in _NODE_GAUGES.items()},
        "map_bytes": ("Memory held by BPF maps.",),
        "problem": ("1 for each of the ProfilingNode's problems.", "reason"),
        "unwritten_profiles_total": ("Intervals whose profile could not be written.",),
    },
)
_POLICY_METRICS = MetricTable(
    "fleetprof_agent_",
    {
        "policy_state": ("1 for the state that the policy is in.", "state"),
        **{name: (meaning,) for name, (_, meaning) in _POLICY_GAUGES.items()},
        "requested_frequency_hertz": ("The sampling rate in the spec.",),
        "restrained": ("1 while the policy runs below its spec to hold a budget.", "cause"),
        "targets": ("Pods, cgroups and processes that exist.",),
        "max_stacks": ("The quota of distinct stacks in force, in Aggregate mode.",),
        "buffer_pages": ("Each CPU's buffer in force, in Stream mode.",),
        "interval_seconds": ("How often the policy is measured.",),
        "measurement_age_seconds": ("The time since its last whole interval.",),
        "cpu_tax_ratio": ("The share of the node's CPU capacity that the policy costs.",),
        "target_slowdown_ratio": ("The share of the targets' CPU time that sampling takes.",),
        "drop_ratio": ("The share of the targets' samples that were dropped.",),
        "complete_stacks_ratio": ("The share of stacks that reach their thread's entry point.",),
        "named_frames_ratio": ("The share of frames that have a name.",),
        "incomplete_samples_total": ("Samples whose unwinding stopped early.", "cause"),
        "budget_ratio": ("The budgets: cpu_tax, target_slowdown and drop_rate.", "budget"),
        **{each.ledger[0]: (each.ledger[1], "outcome") for each in _OF_KINDS},
        "cost_seconds_total": (
            "CPU time charged: interrupt, bpf and agent, which add up to the tax, and "
            "preparation, which is a part of agent.",
            "part",
        ),
    },
    labels=("policy", "policy_namespace"),
)


class AgentMetrics(Collector):
    def __init__(
        self, latest: Callable[[], Snapshot | None], connected: Callable[[], bool]
    ) -> None:
        self._latest, self._connected = latest, connected

    def collect(self) -> Iterator[Metric]:
        yield _NODE_METRICS.single("connected", self._connected())
        if snapshot := self._latest():
            yield from _node_metrics(snapshot)
            yield from _policy_metrics(snapshot)
            yield from snapshot.export_metrics


def _node_metrics(snapshot: Snapshot) -> Iterator[Metric]:
    host = snapshot.report.host
    for name, value in (
        *((name, getattr(host, field)) for name, (field, _) in _NODE_GAUGES.items()),
        ("map_bytes", host.map_bytes),
        ("tick_cost_seconds", host.tick_cost_ns / 1e9 or None),
        ("node_cpu_tax_ratio", cpu_tax(snapshot.report.total)),
        ("node_cpu_tax_ceiling_ratio", host.max_tax),
        ("unwritten_profiles_total", snapshot.unwritten_profiles),
    ):
        if value is not None:
            yield _NODE_METRICS.single(name, value)
    problems = _NODE_METRICS.family("problem")
    for reason in sorted({problem.reason for problem in host.problems}):
        problems.add_metric([reason], 1)
    yield problems


def _policy_metrics(snapshot: Snapshot) -> Iterator[Metric]:
    families = {name: _POLICY_METRICS.family(name) for name in _POLICY_METRICS.metrics}
    for report in snapshot.report_now().policies:
        facts = snapshot.policies[report.uid]
        policy = short_name(facts.policy.name, _MAX_LABEL_LENGTH)
        for name, labels, value in _policy_values(report, facts):
            if value is not None:
                families[name].add_metric([policy, facts.policy.scope.namespace, *labels], value)
    yield from families.values()


def _policy_values(
    report: agent_pb2.PolicyReport, facts: PolicyFacts
) -> Iterator[tuple[str, list[str], float | None]]:
    yield "policy_state", [report.state], 1
    for name, (field, _) in _POLICY_GAUGES.items():
        yield name, [], getattr(report, field) or None
    yield "targets", [], report.targets
    yield "max_stacks", [], None if report.buffer_pages else report.max_stacks or None
    yield "buffer_pages", [], report.buffer_pages or None
    if report.HasField("restraint"):
        yield "restrained", [report.restraint.cause], 1
    if isinstance(spec := facts.policy.spec, PolicySpec):
        yield (
            "requested_frequency_hertz",
            [],
            spec.sampling.frequency_hz * spec.takes_on_cpu or None,
        )
        yield "interval_seconds", [], spec.collection.interval_s
        yield "budget_ratio", ["cpu_tax"], spec.budget.max_cpu_tax_share
        yield "budget_ratio", ["target_slowdown"], spec.budget.max_target_slowdown_share
        yield "budget_ratio", ["drop_rate"], spec.budget.max_drop_rate_share
    if report.HasField("measurement"):
        yield "measurement_age_seconds", [], report.measurement.age_s
        yield "cpu_tax_ratio", [], cpu_tax(report.measurement)
        yield "target_slowdown_ratio", [], target_slowdown(report.measurement)
        yield "drop_ratio", [], ledger_of(report.measurement).drop_rate
        if shares := shares_of(report.measurement):
            yield "complete_stacks_ratio", [], shares.complete
            yield "named_frames_ratio", [], shares.named
    life, agent = facts.lifetime, facts.lifetime.agent
    for cause, samples in life.quality.stops.items():
        yield "incomplete_samples_total", [cause], samples
    drops = ("map_full", "buffer_full", "missed", "unwritten")
    for kind, collector in COLLECTORS.items():
        if kind is DEFAULT_KIND or kind in life.settings:
            ledger = life.usage(kind).ledger
            for outcome in ("filtered", *kind.type.skipped_fields, "recorded", *drops):
                yield collector.metrics.ledger[0], [outcome], getattr(ledger, outcome)
    yield "cost_seconds_total", ["interrupt"], life.interrupt_ns / 1e9
    yield "cost_seconds_total", ["bpf"], life.bpf_ns / 1e9
    yield "cost_seconds_total", ["agent"], sum(agent) / 1e9
    yield "cost_seconds_total", ["preparation"], agent.preparation_ns / 1e9
