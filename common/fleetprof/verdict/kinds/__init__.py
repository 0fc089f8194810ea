"""What each kind of profile adds to a node's figures and messages.

A policy has one tax and one drop rate, whichever kinds it takes, so the conditions are judged
alike for all. Only the words and the advice differ. Advice is given for the kind that costs, or
drops, the most. A new kind is a module here, an entry in KINDS, and its field in `api.status`.
"""

from typing import Protocol

from fleetprof.api.agent_pb2 import Measurement, PolicyReport
from fleetprof.api.caps import Caps
from fleetprof.api.policy import PolicySpec
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.ledger import Ledger
from fleetprof.verdict.kinds import off_cpu, on_cpu


class KindVerdicts(Protocol):
    """A module's contents. Each phrase is empty where it does not apply."""

    def ledger(self, measurement: Measurement) -> Ledger:
        """Its part of the measurement's."""

    def kernel_ns(self, measurement: Measurement) -> int | None:
        """Its part of the cost in the kernel. None where the measurement does not have the kind."""

    def status_fields(self, report: PolicyReport) -> dict[str, object]:
        """Of a node's entry."""

    def setting(self, spec: PolicySpec, frequency_hz: int) -> str:
        """Follows "Profiling the target on a node"."""

    def measured_at(self, measurement: Measurement, frequency_hz: int) -> str:
        """Follows a figure."""

    def lowered_to(self, report: PolicyReport) -> str:
        """The rate in force, if it is below the one that was measured."""

    def is_throttled(self, spec: PolicySpec, report: PolicyReport) -> bool: ...

    def throttling(self, spec: PolicySpec, report: PolicyReport) -> str:
        """What the node does in place of what the spec asks."""

    def suspension(self, spec: PolicySpec) -> str:
        """Likewise."""

    def would_fit(
        self, spec: PolicySpec, measurement: Measurement, frequency_hz: int, caps: Caps | None
    ) -> str:
        """A sentence on the setting that would hold the cost budgets, or on why none can."""

    def drop_remedy(
        self, spec: PolicySpec, report: PolicyReport, map_bytes: int, caps: Caps | None
    ) -> str:
        """`map_bytes` is the node's, or zero if not known."""


KINDS: dict[ProfileKind, KindVerdicts] = {ProfileKind.ON_CPU: on_cpu, ProfileKind.OFF_CPU: off_cpu}


def kinds_of(spec: PolicySpec) -> list[KindVerdicts]:
    return [kind for name, kind in KINDS.items() if name in spec.profiles]


def costliest(measurement: Measurement) -> KindVerdicts:
    """Of two that cost the same, the later."""
    costs_ns = {kind: kind.kernel_ns(measurement) for kind in reversed(KINDS.values())}
    measured_ns = {kind: cost_ns for kind, cost_ns in costs_ns.items() if cost_ns is not None}
    return max(measured_ns, key=measured_ns.__getitem__)


def at_rates(measurement: Measurement, frequency_hz: int) -> str:
    """Such as " at 19 Hz and on every block"."""
    phrases = (kind.measured_at(measurement, frequency_hz) for kind in KINDS.values())
    return " and".join(f" {phrase}" for phrase in phrases if phrase)
