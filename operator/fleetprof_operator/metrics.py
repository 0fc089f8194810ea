"""The operator's Prometheus metrics. No label holds the name of a node or the number of a CPU."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from fleetprof import __version__

_PREFIX = "fleetprof_operator"


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._gauge("build_info", "The operator's release.", "version").labels(__version__).set(1)
        self.policies = self._gauge("policies", "Policies in the cluster.")
        self.nodes = self._gauge("nodes", "Nodes in the cluster.")
        self.agents = self._gauge("agents_connected", "Open streams from agents.")
        self.conditions = self._gauge(
            "policy_conditions", "Policies by the status of each condition.", "type", "status"
        )
        self.reports = self._counter("reports", "Reports received.")
        self.assignments = self._counter("assignments", "Assignments sent.")
        self.streams_ended = self._counter(
            "streams_ended",
            "Agents' streams that ended: closed, replaced, refused or standby.",
            "cause",
        )
        self.leader = self._gauge("leader", "1 while this replica leads, and 0 on a standby.")
        self.terms = self._counter("terms", "Times that this replica became the leader.")
        self.refusals = self._counter("refusals", "Peers turned away.", "reason")
        self.token_reviews = self._counter("token_reviews", "TokenReviews sent.")
        self.held_back = self._counter("messages_delayed", "Messages past a stream's rate.")
        self.certificate_expiry = self._gauge(
            "certificate_expiry_timestamp_seconds", "When the serving certificate ends. 0: no TLS."
        )
        self.tls_failing = self._gauge(
            "tls_failing", "1 while the CA or certificate can't be kept."
        )
        self.writes = self._counter(
            "status_writes",
            "Statuses written, for a verdict, figure or heartbeat.",
            "kind",
            "cause",
        )
        self.events = self._counter("events", "Events: written, suppressed or failed.", "outcome")
        self.api_errors = self._counter("api_errors", "Failed API requests.", "method")
        # A counter that first appears at 1 shows no increase.
        for method in ("GET", "POST", "PUT", "PATCH", "DELETE"):
            self.api_errors.labels(method)
        self.repairs = self._counter(
            "missed_changes", "Changes that a list found and the watch had not delivered.", "kind"
        )
        self.lacking = self._gauge(
            "lacking", "1 for a kind of resource that it cannot read.", "kind"
        )
        self.watch_restarts = self._counter("watch_restarts", "Restarts of the watches.")
        self.evaluation = Histogram(
            f"{_PREFIX}_evaluation_seconds",
            "Time to work out one policy's status.",
            buckets=(0.001, 0.01, 0.1, 1),
            registry=self.registry,
        )

    def _gauge(self, name: str, help: str, *labels: str) -> Gauge:
        return Gauge(f"{_PREFIX}_{name}", help, labels, registry=self.registry)

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"{_PREFIX}_{name}", help, labels, registry=self.registry)
