"""What is done to a fleet of one size, and the figures that come of it."""

import asyncio
import math
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from benchmarks.bench import Row
from benchmarks.fleet import reports
from benchmarks.fleet.agents import Agent
from benchmarks.fleet.stage import POLICY_COUNT, Stage, until
from fleetprof.api.names import NODE_KIND
from fleetprof.errors import FleetprofError
from fleetprof.verdict.conditions import OVER_BUDGET, READY
from fleetprof_operator.kube.client import MERGE_PATCH, POLICIES, PROFILING_NODES, Resource
from fleetprof_operator.status.changes import HEARTBEAT_S, WriteCause, heartbeat_after

_PATIENCE_S = 180.0
_WRITING_PATIENCE_S = 900.0
_MOST_NODES_AWAITED = 1000
"""A larger fleet's first ProfilingNodes take minutes, so a short run goes on beside them."""
_QUIET_S = 3
_BREACHES = 3


class Trial:
    def __init__(self, stage: Stage, steady_s: float) -> None:
        self._stage, self._steady_s = stage, steady_s
        self._is_short = steady_s < HEARTBEAT_S
        self._has_backlog = False
        self._longest_stall_s = 0.0
        self._agents: list[Agent] = []
        self._tasks: list[asyncio.Task[None]] = []

    def steps(self) -> list[Callable[[], Coroutine[Any, Any, list[Row]]]]:
        first = [self._join, self._write_nodes, self._hold_steady]
        return [*first, self._go_over_budget, self._edit, self._reconnect]

    async def close(self) -> None:
        await self._stage.kill_operator()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _join(self) -> list[Row]:
        stage = self._stage
        await stage.start_operator()
        self._operator = await stage.operator()
        self._began_s, self._api_began_s = time.monotonic(), stage.cpu_s("api-server")
        self._agents = [
            Agent(number, node, token, self._operator)
            for number, (node, token) in enumerate(stage.tokens.items())
        ]
        self._tasks = [asyncio.create_task(agent.run()) for agent in self._agents]
        self._tasks.append(asyncio.create_task(self._time_stalls()))
        if not await until(self._is_settled, _PATIENCE_S, 1):
            connected = sum(agent.connected_s is not None for agent in self._agents)
            raise FleetprofError(
                f"the fleet did not settle: {connected} agents are connected, "
                f"after {dict(self._operator.endings)}. "
                f"The simulator itself stalled for up to {self._longest_stall_s:.1f} s"
            )
        took_s = time.monotonic() - self._began_s
        size = max(agent.report_bytes for agent in self._agents)
        return [
            Row("all join and are measured, 10 s of it the first interval", f"{took_s:.1f} s"),
            Row("a report", f"{size / 1000:.1f} KB"),
        ]

    async def _time_stalls(self) -> None:
        """A simulator that is short of CPU misses the operator's deadlines, as no agent would."""
        while True:
            due_s = time.monotonic() + 0.1
            await asyncio.sleep(0.1)
            self._longest_stall_s = max(self._longest_stall_s, time.monotonic() - due_s)

    async def _write_nodes(self) -> list[Row]:
        """Wait until the operator has gone a while without news for any ProfilingNode."""
        stage, counts = self._stage, [-1.0]

        async def is_quiet() -> bool:
            metric = await stage.metrics()
            counts.append(metric("status_writes_total", kind=NODE_KIND, cause=WriteCause.VERDICT))
            return counts[-1] >= len(self._agents) and len(set(counts[-_QUIET_S - 1 :])) == 1

        is_hurried = self._is_short and len(self._agents) > _MOST_NODES_AWAITED
        self._has_backlog = not await until(is_quiet, 0 if is_hurried else _WRITING_PATIENCE_S, 1)
        if self._has_backlog and not is_hurried:
            raise FleetprofError(f"ProfilingNodes are still being written, after {counts[-1]:.0f}")
        if self._has_backlog:
            return []
        took_s = time.monotonic() - self._began_s - _QUIET_S
        api_cpu_s = stage.cpu_s("api-server") - self._api_began_s
        return [
            Row("every ProfilingNode has that", f"{took_s:.0f} s, in {counts[-1]:,.0f} writes"),
            Row("the API server's CPU time until then", f"{api_cpu_s:.0f} s"),
        ]

    async def _hold_steady(self) -> list[Row]:
        """No heartbeat is due in a short run, so other writes stand in for them."""
        stage = self._stage
        period_s = statistics.mean(heartbeat_after(HEARTBEAT_S, a.node) for a in self._agents)
        heartbeats_per_s = (len(self._agents) + POLICY_COUNT) / period_s
        before, cpu_s, began_s = await stage.metrics(), stage.cpu_s(), time.monotonic()
        if self._is_short and not self._has_backlog:
            await self._cause_writes(math.ceil(heartbeats_per_s * self._steady_s))
        await asyncio.sleep(began_s + self._steady_s - time.monotonic())
        cpu_s, took_s = stage.cpu_s() - cpu_s, time.monotonic() - began_s
        after = await stage.metrics()

        def rate(name: str, **labels: str) -> float:
            return (after(name, **labels) - before(name, **labels)) / took_s

        writes = rate("status_writes_total") + rate("events_total", outcome="written")
        cores, how = cpu_s / took_s, ""
        if self._is_short:
            writes -= rate("status_writes_total", kind=NODE_KIND, cause=WriteCause.VERDICT)
            writes += heartbeats_per_s - rate("status_writes_total", cause=WriteCause.HEARTBEAT)
            how = f" ({heartbeats_per_s:.1f} of them heartbeats, by calculation)"
        load = f"while it writes {rate('status_writes_total'):.1f} statuses a second"
        return [
            Row("steady, reports a second", f"{rate('reports_total'):.0f}"),
            Row(
                f"steady, the operator's CPU {load}", f"{cores:.2f} cores", "at most 1", cores <= 1
            ),
            Row(f"steady, API writes a second{how}", f"{writes:.1f}", "at most 20", writes <= 20),
            Row("steady, TokenReviews a second", f"{rate('token_reviews_total'):.1f}"),
        ]

    async def _cause_writes(self, count: int) -> None:
        """Each node is one whose report is due next. The last has time to be written."""
        began_s = time.monotonic()
        for number in range(count):
            await asyncio.sleep(began_s + 0.7 * self._steady_s * number / count - time.monotonic())
            unchanged = (agent for agent in self._agents if agent.timers == reports.CPUS)
            min(unchanged, key=lambda agent: agent.reported_s).timers += 1

    async def _go_over_budget(self) -> list[Row]:
        shown = [await self._breach(name) for name in list(self._stage.policies)[-_BREACHES:]]
        worst_s = map(max, zip(*shown, strict=True))
        return [
            _timed(f"a node over budget shows in {where}, the slowest of {_BREACHES}", took_s, 5)
            for where, took_s in zip(("the policy", "its ProfilingNode"), worst_s, strict=True)
        ]

    async def _breach(self, policy: str) -> tuple[float, float]:
        agent = random.choice(self._agents)
        agent.over_budget.add(self._stage.policies[policy])
        agent.report()

        async def time_until_shown(resource: Resource, name: str) -> float:
            async def is_shown() -> bool:
                status = (await self._stage.kube.get(resource, name) or {}).get("status", {})
                own = [entry for entry in status.get("policies", ()) if entry["name"] == policy]
                return any(
                    (condition["type"], condition["status"]) == (OVER_BUDGET, "True")
                    and agent.node in condition["message"]
                    for condition in (own[0] if own else status).get("conditions", ())
                )

            return await _time_until(is_shown, 0.1)

        return await asyncio.gather(
            time_until_shown(POLICIES, policy), time_until_shown(PROFILING_NODES, agent.node)
        )

    async def _edit(self) -> list[Row]:
        stage = self._stage
        name, uid = next(iter(stage.policies.items()))
        path, began_s = f"{POLICIES.path}/{name}", time.monotonic()
        patch = {"spec": {"sampling": {"stackDepth": len(self._agents) % 509 + 1}}}
        edited = await stage.kube.request("PATCH", path, patch, content_type=MERGE_PATCH)
        generation = edited["metadata"]["generation"]

        async def has_reached_all() -> bool:
            return all(agent.runs[uid].generation == generation for agent in self._agents)

        async def is_ready() -> bool:
            conditions = (await stage.kube.request("GET", path))["status"]["conditions"]
            wanted = {"type": READY, "status": "True", "observedGeneration": generation}
            return any(wanted.items() <= condition.items() for condition in conditions)

        reached_s = await _time_until(has_reached_all, 0.05, began_s)
        return [
            _timed("an edit reaches every agent", reached_s, 10),
            _timed("the edited policy is Ready", await _time_until(is_ready, 0.2, began_s)),
        ]

    async def _reconnect(self) -> list[Row]:
        """The clock runs from the kill, so it includes the next operator's start."""
        stage = self._stage
        peak_megabytes = stage.peak_megabytes()
        self._operator.endings.clear()
        began_s = time.monotonic()
        await stage.kill_operator()
        await stage.start_operator()
        await stage.operator()
        took_s = await _time_until(self._is_settled, 1, began_s)
        peak_megabytes = max(peak_megabytes, stage.peak_megabytes())
        timeouts = self._operator.endings["a dial timed out"]
        return [
            _timed("after kill -9 of the operator, all reconnect and are measured", took_s, 60),
            Row("the operator's CPU time for that", f"{stage.cpu_s():.1f} s"),
            Row("dials that timed out", f"{timeouts:,}"),
            Row("the simulator's own longest stall", f"{self._longest_stall_s:.1f} s"),
            Row(
                "the operator's peak memory",
                f"{peak_megabytes:.0f} MB",
                "at most 500 MB",
                peak_megabytes <= 500,
            ),
        ]

    async def _is_settled(self) -> bool:
        """Every agent has its stream, and every policy is Ready and measured on every node."""
        if any(agent.connected_s is None for agent in self._agents):
            return False
        metric, nodes = await self._stage.metrics(), len(self._agents)
        return (
            metric("agents_connected") == nodes
            and metric("policy_profiling_nodes") == nodes * POLICY_COUNT
            and metric("policy_unmeasured_nodes") == 0
            and metric("policy_conditions", type=READY, status="True") == POLICY_COUNT
        )


async def _time_until(
    holds: Callable[[], Awaitable[bool]], every_s: float, began_s: float | None = None
) -> float:
    began_s = began_s or time.monotonic()
    return time.monotonic() - began_s if await until(holds, _PATIENCE_S, every_s) else math.inf


def _timed(what: str, took_s: float, target_s: float | None = None) -> Row:
    figure = f"{took_s:.1f} s" if took_s < math.inf else f"not in {_PATIENCE_S:.0f} s"
    target = f"within {target_s} s" if target_s else ""
    return Row(what, figure, target, took_s <= (target_s or _PATIENCE_S))
