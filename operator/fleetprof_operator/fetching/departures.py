"""Remembers which nodes have left the cluster, since their samples went with them.

A ConfigMap holds the record along with the nodes that were present. So a new leader also learns
of those that left while nobody led, and takes them to have left just now.
"""

import asyncio
import base64
import json
import logging
import time
import zlib
from typing import NamedTuple

from fleetprof.errors import FleetprofError
from fleetprof_operator.fleet import Fleet
from fleetprof_operator.resources import Node
from fleetprof_operator.tls.stored import Stored

KEPT_S = 24 * 3600
MAX_DEPARTURES = 5000
_KEY = "nodes-v1"
_LOOK_S = 2.0
_SAVE_S = 10.0
_MAX_RECORD_BYTES = 8 << 20

logger = logging.getLogger(__name__)


class Departure(NamedTuple):
    at: float
    """By the wall clock, as it outlives the process."""
    node: Node | None
    """None where an earlier leader saw it."""


class Departures:
    def __init__(self, now: float) -> None:
        self.since = now
        """The record is complete from this time on."""
        self.left: dict[str, Departure] = {}
        self.changes = 0
        self._present: dict[str, Node | None] = {}

    def look(self, fleet: Fleet, now: float) -> None:
        for name in self._present.keys() - fleet.nodes.keys():
            self.left[name] = Departure(now, self._present[name])
        before = self._present
        self._present = {name: node for name, node in fleet.nodes.items() if node.can_run_agent}
        self.changes += before.keys() != self._present.keys()
        for name in self.left.keys() & fleet.nodes.keys():
            del self.left[name]  # Its agent will say what it still has.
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
            present = dict.fromkeys(map(str, record["present"]))
            self.since = float(record["since"])
        except (zlib.error, KeyError, TypeError) as error:
            raise ValueError(str(error)) from error
        self.left = left | self.left
        self._present = present | self._present


class Recorder:
    def __init__(self, fleet: Fleet, stored: Stored | None) -> None:
        self._fleet = fleet
        self._stored = stored
        self._departures = Departures(time.time())
        self._is_restored = False
        self._last_error: str | None = None

    def current(self) -> Departures:
        self._departures.look(self._fleet, time.time())
        return self._departures

    async def run(self) -> None:
        saved_s, saved = time.monotonic(), self._departures.changes
        while True:
            await asyncio.sleep(_LOOK_S)
            changes = self.current().changes
            if (changes != saved or self._last_error) and time.monotonic() >= saved_s + _SAVE_S:
                saved_s, saved = time.monotonic(), changes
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
            if (text := self.current().dump()) != stored.data.get(_KEY):
                await stored.write({_KEY: text})
            self._last_error = None
        except (FleetprofError, ValueError) as error:
            if str(error) != self._last_error:
                fields = {"record": stored.title, "error": str(error)}
                logger.warning("cannot keep the record of nodes that have left", extra=fields)
            self._last_error = str(error)
