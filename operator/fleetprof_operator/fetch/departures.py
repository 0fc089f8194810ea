"""Remembers which nodes have left the cluster, or the agent's DaemonSet, with their samples.

A ConfigMap holds the record along with the nodes that were present. So a new leader also learns
of those that left while nobody led, and takes them to have left just now.

Its key `nodes-v1` holds base64 of zlib of JSON: `since`, from when the record is complete;
`present`, the names; and `left`, pairs of a name and a Unix time, oldest first.
"""

import asyncio
import base64
import json
import logging
import time
import zlib
from typing import NamedTuple

from fleetprof.errors import FleetprofError
from fleetprof_operator.kube.data_object import DataObject
from fleetprof_operator.logs import FailureLog
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.placement import Fit
from fleetprof_operator.state.resources import Node

KEPT_S = 24 * 3600
MAX_DEPARTURES = 5000
_KEY = "nodes-v1"
_SETTLING_S = 60.0
_SAVE_S = 10.0
_MAX_RECORD_BYTES = 8 << 20

logger = logging.getLogger(__name__)


class Departure(NamedTuple):
    at: float
    """By the wall clock, as it outlives the process."""
    node: Node | None
    """None where an earlier leader saw it."""


class _Present(NamedTuple):
    since: float
    node: Node | None


class Departures:
    def __init__(self, now: float) -> None:
        self.since = now
        """The record is complete from this time on."""
        self.left: dict[str, Departure] = {}
        """A node that is back stays in it, as it may have come back without its samples."""
        self.changes = 0
        self._present: dict[str, _Present] = {}

    def look(self, fleet: Fleet, now: float) -> None:
        before, self._present = self._present, {}
        for name, node in fleet.nodes.items():
            if node.fit is Fit.RUNS or (node.fit is Fit.STAYS and name in fleet.agents):
                self._present[name] = _Present(before[name].since if name in before else now, node)
        for name, (since, last) in before.items():
            current = fleet.nodes.get(name)
            if current is None or (last and last.uid != current.uid):
                has_left = True
            else:  # A new node is often labelled, or tainted, only after it has joined.
                had_agent = name in fleet.agents or since < now - _SETTLING_S
                has_left = had_agent and not current.can_run_agent
            if has_left:
                self.left.pop(name, None)
                self.left[name] = Departure(now, last)
        self.changes += before.keys() != self._present.keys()
        while self.left:
            name, oldest = next(iter(self.left.items()))
            if len(self.left) <= MAX_DEPARTURES and oldest.at > now - KEPT_S:
                break
            self.since = max(self.since, self.left.pop(name).at)

    def dump(self) -> str:
        left = [(name, departure.at) for name, departure in self.left.items()]
        record = {"since": self.since, "present": sorted(self._present), "left": left}
        return base64.b64encode(zlib.compress(json.dumps(record).encode(), 1)).decode()

    def restore(self, text: str) -> None:
        """Join an earlier leader's record to this one. Raises ValueError."""
        try:
            data = zlib.decompressobj().decompress(base64.b64decode(text), _MAX_RECORD_BYTES)
            record = json.loads(data)
            left = {str(name): Departure(float(at), None) for name, at in record["left"]}
            present = dict.fromkeys(map(str, record["present"]), _Present(0.0, None))
            self.since = float(record["since"])
        except (zlib.error, KeyError, TypeError) as error:
            raise ValueError(str(error)) from error
        self.left = left | self.left
        self._present = present | self._present


class DepartureWriter:
    """Keeps the record in its ConfigMap."""

    def __init__(self, fleet: Fleet, departures: Departures, stored: DataObject | None) -> None:
        self._fleet = fleet
        self._stored = stored
        self._departures = departures
        self._is_restored = False
        self._failures = FailureLog(logger, "cannot keep the record of nodes that have left")

    async def run(self) -> None:
        saved = self._departures.changes
        while True:
            await asyncio.sleep(_SAVE_S)
            if self._departures.changes != saved or self._failures.cause:
                saved = self._departures.changes
                await self.save()

    async def save(self) -> None:
        """The first call takes in the stored record. Only a change is written."""
        if (stored := self._stored) is None:
            return
        try:
            await stored.read()
            if not self._is_restored:
                self._is_restored = True
                if _KEY in stored.data:
                    self._departures.restore(stored.data[_KEY])
            self._departures.look(self._fleet, time.time())
            if (text := self._departures.dump()) != stored.data.get(_KEY):
                await stored.write({_KEY: text})
            self._failures.clear()
        except (FleetprofError, ValueError) as error:
            self._failures.add(error, record=stored.title)
