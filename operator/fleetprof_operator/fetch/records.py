"""What a leader keeps in mind for fetches: nodes that left, policies' lifetimes, pods' places."""

import asyncio
import time
from dataclasses import dataclass, field

from fleetprof_operator.fetch.departures import Departures
from fleetprof_operator.fetch.lifetimes import Lifetimes
from fleetprof_operator.fetch.pod_history import PodHistory, PodWatches
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.resources import Moment

_LOOK_S = 2.0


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


async def keep_current(records: Records, watches: PodWatches) -> None:
    records.fleet.lacks_pods = watches.lacks_pods
    try:
        while True:
            records.look(Moment.now())
            watches.confirm()
            watches.follow(records.fleet, time.monotonic())
            await asyncio.sleep(_LOOK_S)
    finally:
        watches.close()
