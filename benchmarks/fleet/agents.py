"""Simulated agents: they dial, back off and report when real ones would, and sample nothing."""

import asyncio
import random
import ssl
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

from benchmarks.fleet import reports
from benchmarks.fleet.wire import Call
from fleetprof import __version__
from fleetprof.api import agent_pb2
from fleetprof.daemon.backoff import Backoff
from fleetprof_agent.control import link

INTERVAL_S = 10.0
_DIALS_A_TURN = 32


@dataclass
class Operator:
    """Where agents dial, and what became of their attempts."""

    port: int
    name: str
    tls: ssl.SSLContext
    endings: Counter[str] = field(default_factory=Counter)
    _decoding_slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_DIALS_A_TURN)
    )

    async def turn_to_dial(self) -> None:
        """Real agents have a CPU each, and these share one: were all to begin their handshakes in
        one turn of the loop, none would finish in time. Any number may await the operator."""
        async with self._decoding_slots:
            await asyncio.sleep(0)


@dataclass
class _Run:
    generation: int
    due_s: float
    measured_s: float | None = None


class Agent:
    def __init__(self, number: int, node: str, token: str, operator: Operator) -> None:
        self.node, self._token, self._operator = node, token, operator
        # The operator holds a failed review against the address that it came from.
        self._address = f"127.1.{number // 250}.{number % 250 + 1}"
        self._level = number % reports.LEVELS
        self._boot_s = random.uniform(0, INTERVAL_S)
        self.runs: dict[str, _Run] = {}
        self.over_budget: set[str] = set()
        """The policies to report as too dear, by UID."""
        self.timers = reports.CPUS
        self.connected_s: float | None = None
        self.reported_s = 0.0
        self.report_bytes = 0
        self._fewer_reports = False
        self._last_sent: object = None
        """The digest of the last report, unless that was left out."""
        self._call: Call | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        """The loop of the agent's Link, with its constants."""
        backoff = Backoff(link._FIRST_BACKOFF_S, link._LONGEST_BACKOFF_S)
        dial_s = link._FIRST_DIAL_S
        try:
            while True:
                await self._operator.turn_to_dial()
                began_s = time.monotonic()
                in_time = await self._attempt(dial_s)
                dial_s = link._FIRST_DIAL_S if in_time else min(2 * dial_s, link._LONGEST_DIAL_S)
                if self.connected_s is not None:
                    began_s = time.monotonic()
                    if began_s - self.connected_s >= link._STEADY_S:
                        backoff.reset()
                self.connected_s = None
                due_s = began_s + backoff.fail()
                pause_s = random.uniform(0, link._FIRST_BACKOFF_S)
                await asyncio.sleep(max(due_s - time.monotonic(), pause_s))
        finally:
            if self._timer:
                self._timer.cancel()

    async def _attempt(self, dial_s: float) -> bool:
        """Return whether the operator answered the dial in time, if only with a refusal."""
        operator = self._operator
        call = self._call = Call(self._read_hello, self._obey)
        try:
            await call.dial(
                self._address, operator.port, operator.tls, operator.name, self._token, dial_s
            )
            operator.endings[await call.ended] += 1
        except TimeoutError:
            operator.endings["a dial timed out"] += 1
            return False
        except OSError:
            operator.endings["a dial failed"] += 1
        finally:
            self._call = self._last_sent = None
            call.close()
        return True

    def _read_hello(self) -> None:
        hello = agent_pb2.Hello(node=self.node, agent_version=__version__)
        message = agent_pb2.AgentMessage(hello=hello, sent_s=time.monotonic())
        if self._call:
            self._call.send(message.SerializeToString())

    def _obey(self, message: bytes) -> None:
        now_s = time.monotonic()
        self.connected_s = self.connected_s or now_s
        self._fewer_reports, assigned = _assigned(message)
        self.runs = {
            uid: run
            if (run := self.runs.get(uid)) and run.generation == generation
            else _Run(generation, now_s + INTERVAL_S)
            for uid, generation in assigned
        }
        self._turn()

    def _turn(self) -> None:
        """A generation's first interval is whole. The rest end with the node's other policies'."""
        now_s = time.monotonic()
        aligned_s = round((now_s - self._boot_s) / INTERVAL_S + 1) * INTERVAL_S + self._boot_s
        for run in self.runs.values():
            if run.due_s <= now_s + 0.01:
                run.measured_s, run.due_s = now_s, aligned_s
        self.report()
        if self._timer:
            self._timer.cancel()
        due_s = min((run.due_s for run in self.runs.values()), default=now_s + INTERVAL_S)
        self._timer = asyncio.get_running_loop().call_at(due_s, self._turn)

    def report(self) -> None:
        if self._call is None or self.connected_s is None or self._call.is_writing:
            return
        states = [(uid, run.generation, run.measured_s is None) for uid, run in self.runs.items()]
        digest = states, set(self.over_budget), self.timers
        if self._fewer_reports and digest == self._last_sent:
            self._last_sent = None
            return
        self._last_sent = digest
        now_s = self.reported_s = time.monotonic()
        parts = [
            reports.part(
                uid,
                run.generation,
                self._level,
                None if run.measured_s is None else now_s - run.measured_s,
                uid in self.over_budget,
            )
            for uid, run in self.runs.items()
        ]
        message = reports.report(self._level, self.timers, parts)
        message += agent_pb2.AgentMessage(sent_s=now_s).SerializeToString()
        self.report_bytes = len(message)
        self._call.send(message)


@lru_cache
def _assigned(message: bytes) -> tuple[bool, list[tuple[str, int]]]:
    assignment = agent_pb2.OperatorMessage.FromString(message).assignment
    return assignment.fewer_reports, [(each.uid, each.generation) for each in assignment.policies]
