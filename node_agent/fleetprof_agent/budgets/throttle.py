"""The Throttle action: the highest rung at which one policy fits both of its budgets."""

from dataclasses import dataclass, field

from fleetprof.api.protocol import Cause
from fleetprof_agent.budgets.ladder import LOWEST_HZ, rung_at_most
from fleetprof_agent.budgets.raising import HEADROOM_DOWN, HEADROOM_UP, RaiseDelay
from fleetprof_agent.collectors.usage import Load


@dataclass(frozen=True)
class Cap:
    frequency_hz: int
    cause: Cause
    no_rate_fits: bool = False


@dataclass
class Throttle:
    asked_hz: int
    max_tax: float
    max_slowdown: float
    cap: Cap | None = None
    _raise_delay: RaiseDelay = field(default_factory=RaiseDelay)
    _peak: Load = field(default_factory=Load)

    @property
    def rate_hz(self) -> int:
        return self.cap.frequency_hz if self.cap else self.asked_hz

    def after_interval(self, load: Load, was_over: bool, intervals: float = 1) -> None:
        """`was_over`: the interval broke a budget at the rate that it ran at."""
        if was_over:
            self._raise_delay.stepped_down()
            self.cap, self._peak = self._fitting(load, HEADROOM_DOWN), Load()
            return
        self._peak = self._peak.peak(load)
        if self._raise_delay.may_look_up(intervals):
            peak, self._peak = self._peak, Load()
            if self.cap:
                self._climb(self.cap, self._fitting(peak, HEADROOM_UP))

    def _climb(self, cap: Cap, higher: Cap | None) -> None:
        if higher is None or higher.frequency_hz > cap.frequency_hz:
            self._raise_delay.climbed()
            self.cap = higher
        else:
            self.cap = Cap(cap.frequency_hz, cap.cause)

    def _fitting(self, load: Load, headroom: float) -> Cap | None:
        limit_hz, cause = min(
            (load.tax_limit_hz(self.max_tax), Cause.CPU_TAX),
            (load.slowdown_limit_hz(self.max_slowdown), Cause.TARGET_SLOWDOWN),
        )
        if self.asked_hz <= headroom * limit_hz:
            return None
        rate_hz = min(rung_at_most(headroom * limit_hz), self.asked_hz)
        # That is said only of a rate that has been tried: overhead can be a passing lump.
        return Cap(rate_hz, cause, no_rate_fits=limit_hz < self.rate_hz <= LOWEST_HZ)
