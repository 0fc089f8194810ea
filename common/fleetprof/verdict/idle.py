"""Why a profile has no samples: no targets, targets that were not on a CPU, or every one lost."""

from enum import Enum

from fleetprof.api.agent_pb2 import Measurement, PolicyReport
from fleetprof.api.caps import Caps
from fleetprof.api.describe import describe_target
from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import State
from fleetprof.profiles.ledger import Ledger
from fleetprof.verdict.capped import ASK
from fleetprof.verdict.figures import ledger_of


class Idle(Enum):
    """Why targets that exist gave no samples, in words without figures: those would keep moving."""

    NOT_ON_CPU = (
        "No samples: the targets exist, but no tick found them on a CPU. "
        "If they are waiting, an OffCPU profile would show for what: add it to spec.profiles."
    )
    NO_BLOCKS = (
        "Nothing recorded: the targets exist, but none has left a CPU for offCPU.minBlock or more."
    )
    ALL_LOST = (
        "No samples: the targets ran, but every sample was lost. "
        "SamplesDropped has the cause and its remedies."
    )


def in_words(idle: Idle, caps: Caps | None = None) -> str:
    if idle is Idle.NOT_ON_CPU and caps and "OffCPU" not in caps.profiles:
        return f"{idle.value.rpartition(': ')[0]}: {ASK} let tenants take one."
    return idle.value


def idleness_of(measurement: Measurement, ledger: Ledger) -> Idle | None:
    """`ledger` is the measurement's. A block that began long ago fills a profile all the same."""
    if ledger.recorded:
        return None
    if ledger.dropped:
        return Idle.ALL_LOST
    if measurement.HasField("off_cpu"):
        return None if measurement.off_cpu.blocked_ns else Idle.NO_BLOCKS
    return Idle.NOT_ON_CPU


def why_empty(
    spec: PolicySpec, report: PolicyReport, had_targets: bool = False, caps: Caps | None = None
) -> str:
    """Why the report's measurement has no samples; empty if it has some, or was not to have any.

    `had_targets` is for a caller that saw targets earlier, which may have exited by this report.
    """
    if report.state not in (State.PROFILING, State.NO_TARGETS):
        return ""
    idle = idleness_of(report.measurement, ledger_of(report.measurement))
    is_idle = idle in (Idle.NOT_ON_CPU, Idle.NO_BLOCKS)
    if is_idle and report.state == State.NO_TARGETS and not had_targets:
        return f"No samples: there are no targets, since nothing matches {describe_target(spec)}."
    return in_words(idle, caps) if idle and report.HasField("measurement") else ""
