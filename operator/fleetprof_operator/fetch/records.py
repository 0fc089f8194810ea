"""What a leader keeps in mind for fetches: nodes that left, policies' lifetimes, pods' places."""

from dataclasses import dataclass, field

from fleetprof_operator.fetch.departures import Departures
from fleetprof_operator.fetch.lifetimes import Lifetimes
from fleetprof_operator.fetch.pod_history import PodHistory
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.resources import Moment


@dataclass(frozen=True)
class Records:
    fleet: Fleet
    departures: Departures
    lifetimes: Lifetimes
    pod_history: PodHistory = field(default_factory=PodHistory)

    @classmethod
    def starting(cls, fleet: Fleet, now: Moment) -> "Records":
        return cls(fleet, Departures(now.wall.timestamp()), Lifetimes(now.wall.timestamp()))

    def look(self, now: Moment) -> None:
        self.departures.look(self.fleet, now.wall.timestamp())
        self.lifetimes.look(self.fleet, now.wall.timestamp())
        self.pod_history.look(self.fleet, self.departures.left, now.s)
