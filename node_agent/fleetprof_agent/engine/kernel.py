"""The sampler, made when a policy first needs it, and the calibration that goes with it."""

import logging
import time
from collections.abc import Callable, Mapping

from fleetprof.daemon.backoff import Backoff
from fleetprof_agent.collectors.buffers import first_ring_bytes
from fleetprof_agent.collectors.oncpu.calibration import Calibration
from fleetprof_agent.collectors.oncpu.tick_cost import read_tick_costs_ns, where_ticks_land
from fleetprof_agent.collectors.sampler import Sampler
from fleetprof_agent.engine.admission import NodeCapacity, usable_rate_hz
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.system import host
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import Problem, ProblemError
from fleetprof_agent.worker.scheduler import JobScheduler

_FIRST_RETRY_S, _LAST_RETRY_S = 10.0, 600.0
_HOOK_RETRY_S = 240.0
_MAX_RING_BYTES = 64 << 20
_KEPT_FOR_TABLES = 1 / 8
"""Of the memory that policies could have. Unwind tables also get what the policies leave."""

logger = logging.getLogger(__name__)


class Kernel:
    def __init__(
        self,
        scheduler: JobScheduler,
        runtimes: Runtimes,
        meter: Meter,
        listen: Callable[[int], None],
        max_map_bytes: int,
    ) -> None:
        self._scheduler, self._meter, self._listen = scheduler, meter, listen
        self._runtimes, self._max_map_bytes = runtimes, max_map_bytes
        self._failure: Problem | None = None
        self._backoff = Backoff(_FIRST_RETRY_S, _LAST_RETRY_S, jitter=False)
        self._hook_failure: Problem | None = None
        self._retry_hook_at_s = 0.0
        self._max_rate_hz, self._has_calibrated = 1, False
        self._busy_ns: Mapping[int, int] = {}
        self.calibration = Calibration(self._read_tick_costs_ns)
        self.sampler: Sampler | None = None
        self.loaded_at_s = float("inf")
        self.ring_bytes = 0

    @property
    def tick_cost_ns(self) -> int | None:
        return self.calibration.tick_cost_ns

    @property
    def ring_can_grow(self) -> bool:
        return 2 * self.ring_bytes <= min(self._max_map_bytes // 4, _MAX_RING_BYTES)

    def grow_ring(self, times: int) -> None:
        for _ in range(times):
            self.ring_bytes <<= self.ring_can_grow

    def room(self) -> NodeCapacity:
        """Raises ProblemError where this node cannot sample at all."""
        limits = host.read_limits()
        self._max_rate_hz = usable_rate_hz(limits)
        sampler = self.sampler or self._load()
        if not sampler.plan.slots:
            self.ring_bytes = first_ring_bytes()
        free_bytes = self._max_map_bytes - sampler.maps.fixed_bytes - self.ring_bytes
        if sampler.has_tables:
            free_bytes -= int(_KEPT_FOR_TABLES * max(free_bytes, 0))
        free_bytes -= sampler.later_map_bytes
        return NodeCapacity(
            limits, not sampler.without_btf, free_bytes, has_tables=sampler.has_tables
        )

    def load_hook(self) -> Problem | None:
        """For the first policy that takes OffCPU. Returns why there can be none."""
        try:
            sampler = self.sampler or self._load()
        except ProblemError as error:
            return error.problem
        if sampler.hook is None and time.monotonic() >= self._retry_hook_at_s:
            try:
                with self._meter.preparing():
                    sampler.load_hook()
            except ProblemError as error:
                self._hook_failure = error.problem
                self._retry_hook_at_s = time.monotonic() + _HOOK_RETRY_S
        return None if sampler.hook else self._hook_failure

    def note_stretch(self, ticks: int, busy_ns: Mapping[int, int]) -> None:
        self.calibration.count_ticks(ticks)
        if any(busy_ns.values()):
            self._busy_ns = busy_ns

    def follow_timers(self) -> None:
        """Call after a swap."""
        if self.sampler and (timers_hz := sum(self.sampler.plan.rates_hz)):
            with self._meter.preparing():
                self.calibration.follow(timers_hz, self._max_rate_hz)

    def refresh_calibration(self) -> None:
        """Does so only now and then, and only while something is sampled."""
        if self.sampler and self.sampler.plan.rates_hz and self.calibration.is_due:
            self.calibration.refresh(self._max_rate_hz)

    def _read_tick_costs_ns(self, rate_hz: int, readings: int) -> list[float]:
        assert self.sampler is not None
        program_fd, ledger = self.sampler.calibration_program_fd, self.sampler.maps.calibration
        self._has_calibrated = True
        try:
            with where_ticks_land(self._busy_ns, sum(self.sampler.plan.rates_hz)):
                return read_tick_costs_ns(program_fd, ledger, rate_hz, readings)
        except OSError as error:
            logger.warning("could not calibrate", extra={"error": error})
            return []

    @property
    def problems(self) -> list[Problem]:
        if self.sampler is None:
            return [self._failure] if self._failure else []
        noisy = self.calibration.problem if self._has_calibrated else None
        problems = [*([noisy] if noisy else ()), *self.sampler.unwinder.problems]
        problems += self.sampler.balance.problems
        if not self.sampler.without_btf:
            return problems
        message = (
            f"Running without BTF ({self.sampler.without_btf}), so stacks follow only frame "
            "pointers, and a reused PID or an exec may be noticed late. Use a kernel from 5.15 on "
            "with CONFIG_DEBUG_INFO_BTF, and no lockdown=confidentiality."
        )
        return [Problem("NoBTF", message), *problems]

    def close(self) -> None:
        if self.sampler:
            self.sampler.close()

    def _load(self) -> Sampler:
        if self._failure and self._backoff.is_waiting(time.monotonic()):
            raise ProblemError(*self._failure)
        try:
            with self._meter.preparing():
                self.sampler = Sampler(
                    self._scheduler, self._runtimes, self._meter, self._listen, self._max_map_bytes
                )
        except ProblemError as error:
            self._failure = error.problem
            self._backoff.fail(time.monotonic())
            raise
        self.loaded_at_s = time.monotonic()
        logger.info("loaded the BPF programs", extra={"btf": not self.sampler.without_btf})
        return self.sampler
