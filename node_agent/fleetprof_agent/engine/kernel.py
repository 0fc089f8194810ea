"""The sampler and its collectors, each loaded when a policy first needs it.

A load that failed is tried again ever more rarely, since compiling takes seconds of CPU time.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fleetprof.api.policy import PolicySpec
from fleetprof.api.reasons import NoticeReason
from fleetprof.daemon.backoff import Backoff
from fleetprof.profiles.kinds import DEFAULT_KIND, ProfileKind
from fleetprof_agent.collectors.collector import Collector
from fleetprof_agent.collectors.maps import first_ring_bytes
from fleetprof_agent.collectors.registry import collectors_for
from fleetprof_agent.collectors.sampler import Sampler
from fleetprof_agent.engine.admission import NodeCapacity
from fleetprof_agent.system import host
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import Problem, ProblemError

_FIRST_RETRY_S, _LAST_RETRY_S = 10.0, 600.0
_MAX_RING_BYTES = 64 << 20
_KEPT_FOR_TABLES = 1 / 8
"""Of the memory that policies could have. Unwind tables also get what the policies leave."""

logger = logging.getLogger(__name__)


class Kernel:
    def __init__(
        self, new_sampler: Callable[[], Sampler], meter: Meter, max_map_bytes: int
    ) -> None:
        self._new_sampler, self._meter, self._max_map_bytes = new_sampler, meter, max_map_bytes
        self._failures: dict[ProfileKind, Problem] = {}
        self._backoffs: defaultdict[ProfileKind, Backoff] = defaultdict(
            lambda: Backoff(_FIRST_RETRY_S, _LAST_RETRY_S, jitter=False)
        )
        self._limits: host.Limits | None = None
        self._busy_ns: Mapping[int, int] = {}
        self.sampler: Sampler | None = None
        self.loaded_at_s = float("inf")
        self.ring_bytes = 0

    @property
    def collectors(self) -> Iterable[Collector[Any]]:
        return self.sampler.collectors.values() if self.sampler else ()

    @property
    def tick_cost_ns(self) -> int | None:
        return next(filter(None, (each.tick_cost_ns for each in self.collectors)), None)

    @property
    def ring_can_grow(self) -> bool:
        return 2 * self.ring_bytes <= min(self._max_map_bytes // 4, _MAX_RING_BYTES)

    def grow_ring(self) -> None:
        """Fourfold, as far as it can."""
        for _ in range(2):
            self.ring_bytes <<= self.ring_can_grow

    def capacity(self) -> NodeCapacity:
        """Raises ProblemError where this node cannot sample at all."""
        limits = self._limits = host.read_limits()
        sampler = self._load(DEFAULT_KIND)
        if not sampler.plan.slots:
            self.ring_bytes = first_ring_bytes()
        free_bytes = self._max_map_bytes - sampler.maps.fixed.bytes - self.ring_bytes
        if sampler.has_tables:
            free_bytes -= int(_KEPT_FOR_TABLES * max(free_bytes, 0))
        free_bytes -= sampler.later_map_bytes
        return NodeCapacity(
            limits, not sampler.without_btf, free_bytes, has_tables=sampler.has_tables
        )

    def load_collectors(self, spec: PolicySpec) -> Problem | None:
        """Those that the sampler does not come with. Returns why one cannot be had."""
        try:
            for kind in collectors_for(spec).keys() - {DEFAULT_KIND}:
                self._load(DEFAULT_KIND)
                self._load(kind)
        except ProblemError as error:
            return error.problem
        return None

    def note_busy(self, busy_ns: Mapping[int, int]) -> None:
        if any(busy_ns.values()):
            self._busy_ns = busy_ns

    def calibrate(self) -> None:
        """Call after a turn."""
        if self.sampler and self._limits:
            for collector in self.collectors:
                collector.calibrate(self.sampler.plan, self._limits, self._busy_ns)

    def recalibrate(self) -> None:
        for collector in self.collectors:
            collector.recalibrate()

    @property
    def problems(self) -> list[Problem]:
        if self.sampler is None:
            return list(self._failures.values())
        if not self.sampler.without_btf:
            return self.sampler.problems
        message = (
            f"Running without BTF ({self.sampler.without_btf}), so stacks follow only frame "
            "pointers, and a reused PID or an exec may be noticed late. Use a kernel from 5.15 on "
            "with CONFIG_DEBUG_INFO_BTF, and no lockdown=confidentiality."
        )
        return [Problem(NoticeReason.NO_BTF, message), *self.sampler.problems]

    def close(self) -> None:
        if self.sampler:
            self.sampler.close()

    def _load(self, kind: ProfileKind) -> Sampler:
        if self.sampler and kind in self.sampler.collectors:
            return self.sampler
        if self._backoffs[kind].is_waiting(time.monotonic()):
            raise ProblemError(*self._failures[kind])
        try:
            with self._meter.preparing():
                if self.sampler is None:
                    self.sampler, self.loaded_at_s = self._new_sampler(), time.monotonic()
                    has_btf = not self.sampler.without_btf
                    logger.info("loaded the BPF programs", extra={"btf": has_btf})
                self.sampler.load(kind)
        except ProblemError as error:
            self._failures[kind] = error.problem
            self._backoffs[kind].fail(time.monotonic())
            raise
        return self.sampler
