"""status.lastBreach: the latest breach that any agent has told of, or that status holds already.

The stored status is what keeps it across restarts of the operator. Agents give only its age, so a
new operator arrives at a slightly different time for the very breach that is stored.
"""

from datetime import timedelta
from typing import NamedTuple

from fleetprof.api import agent_pb2
from fleetprof.api.status import LastBreach, PolicyStatus
from fleetprof.verdict.breaches import describe_breach
from fleetprof_operator.state.resources import Moment

_ROUNDING = timedelta(seconds=1)
_CLOCK_SLACK = timedelta(seconds=60)


class SeenBreach(NamedTuple):
    at_s: float
    node: str
    breach: agent_pb2.Breach

    @classmethod
    def of(cls, at_s: float, node: str, breach: agent_pb2.Breach) -> "SeenBreach":
        """With a copy, since a part of a report keeps the whole report in memory."""
        return cls(at_s, node, agent_pb2.Breach.FromString(breach.SerializeToString()))


def last_breach(status: PolicyStatus, seen: SeenBreach | None, now: Moment) -> LastBreach | None:
    stored = status.last_breach
    if seen is None:
        return stored
    words = describe_breach(seen.node, seen.breach)
    new = LastBreach(
        time=(now.wall - timedelta(seconds=now.s - seen.at_s)).replace(microsecond=0),
        node=seen.node,
        reason=seen.breach.reason,
        message=f"{words} (generation {seen.breach.generation}).",
    )
    # A time that is yet to come, as after the clock was set back, would hide every new breach.
    if stored is None or stored.time > now.wall + _CLOCK_SLACK:
        return new
    # The same words can be those of a later interval, but not of one before they were written.
    written = (status.measured_at or stored.time) + _ROUNDING
    same = new.message == stored.message and new.time <= min(written, stored.time + _CLOCK_SLACK)
    return stored if same or new.time < stored.time else new
