"""What the agent asks of each kind of profile.

A collector owns its hook, its ledger and how it is thinned. The filter, the stack walk, the counts,
the buffers, accounts, budgets and everything after them are shared, and keyed by kind. To add one:

1. Describe it: a member of `fleetprof.profiles.kinds.ProfileKind`, which `spec.profiles` may name.
2. Write `bpf/collectors/NAME.c`: its hook, which runs the filter, and `NAME_record`.
3. In `collectors/NAME/`, subclass `plan.Settings` and `Collector`.
4. Add the collector to `registry.COLLECTORS`.

A collector is made when a policy first asks for its kind, and attached only while one has a target.
All of its methods are for the engine's thread, but the static ones, which need no kernel.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.model import Frame
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.collectors.map_set import Counts, MapSet
from fleetprof_agent.collectors.maps import MapGroup, Maps
from fleetprof_agent.collectors.plan import Plan, PolicyReading, Settings
from fleetprof_agent.collectors.usage import FULL_RATE_HZ, Usage
from fleetprof_agent.system.host import Limits
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.unwind.late.finisher import Finisher
from fleetprof_agent.worker.scheduler import JobScheduler

S = TypeVar("S", bound=Settings)


class Context(NamedTuple):
    """What collectors share."""

    maps: Maps
    programs: Programs
    meter: Meter
    max_map_bytes: int
    catch_up: Callable[[], None]
    """Returns once all that has been sent through the ring so far has been read."""
    listen: Callable[[int], None]
    """Takes a descriptor. Whenever more can be read from that, each collector is attended to."""
    scheduler: JobScheduler
    finisher: Finisher


class Swap(NamedTuple):
    old: MapSet
    """Idle now. All of its records have been read, and its table has all of its stacks."""
    new: MapSet
    at_s: float
    counts: Counts


class Metrics(NamedTuple):
    """A kind's own, for Prometheus."""

    ledger: tuple[str, str]
    """The name and meaning of the counter of its events, by outcome."""
    policy: dict[str, tuple[str, str]]
    """Gauges by name: the field of a PolicyReport that each shows, and its meaning."""
    node: dict[str, tuple[str, str]]
    """Likewise of a Host."""


class Collector(ABC, Generic[S]):
    kind: ClassVar[ProfileKind]
    metrics: ClassVar[Metrics]
    record_tag: ClassVar[int]
    """What its own records start with, in the ring and in Stream buffers."""
    notice_tags: ClassVar[tuple[int, ...]] = ()
    """Likewise for any others that it sends through the ring."""
    has_timer: ClassVar[bool] = False
    """Its policies at one rate then share a cost, and the node's ceiling moves them together."""
    count_per_sample: ClassVar[int] = 1
    """How much of a stack's count weighs as one sample, in the figures of quality."""

    @staticmethod
    def asked_hz(spec: PolicySpec) -> int:
        """The rate that no budget has lowered."""
        return FULL_RATE_HZ

    @staticmethod
    @abstractmethod
    def settings_for(spec: PolicySpec, rate_hz: int, limits: Limits) -> tuple[S, list[Problem]]:
        """Thins it to the rate that budgets allow. The problems say what the node cannot give."""

    @staticmethod
    def most_events_per_s(spec: PolicySpec, cpus: int) -> float:
        """No more stacks than that can be found, so no more map memory is set aside."""
        return math.inf

    @staticmethod
    def trim(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
        """Takes the hook's own frames off a named stack."""
        return frames

    @abstractmethod
    def __init__(self, context: Context, own: MapGroup) -> None:
        """Loads its programs, and adds its maps to `own`. It may run in another thread.

        Raises ProblemError or OSError where this kernel cannot have them.
        """

    def policies(self, plan: Plan) -> Iterator[tuple[int, str, S]]:
        """The position, UID and settings of each one that takes this kind."""
        for at, (uid, slot) in enumerate(plan.slots.items()):
            if settings := slot.kinds.get(self.kind):
                yield at, uid, cast(S, settings)

    @abstractmethod
    def attach(self, plan: Plan, config: Any) -> None:
        """Before a swap: writes its part of struct config, and attaches what the plan needs.

        Raises OSError if the kernel refuses. The plan in force then stays so.
        """

    @abstractmethod
    def read(self, swap: Swap) -> tuple[Usage, dict[str, PolicyReading]]:
        """After it: the node's usage under the old plan, and each policy's reading by its UID."""

    @abstractmethod
    def detach(self, plan: Plan) -> None:
        """Last, even if the swap failed: lets go of what the plan in force does not need."""

    def detach_dead(self, cpus_changed: bool) -> bool:
        """First of all. Returns whether it found that a CPU has been offline."""
        return False

    def take_record(self, record: bytes) -> None:
        """One of its own, from the ring."""
        raise NotImplementedError

    def attend(self) -> None:
        """Between swaps, after the buffers have been emptied: does a short slice of its work."""

    def close(self) -> None:
        self.detach(Plan())

    def calibrate(self, plan: Plan, limits: Limits, busy_ns: Mapping[int, int]) -> None:
        """After each turn: measures what its hook costs, if the plan has changed that."""

    def recalibrate(self) -> None:
        """When an interval is about to end: keeps that measure up to date."""

    @property
    def tick_cost_ns(self) -> int | None:
        """What each of its `Usage.interrupts` costs, if it has any and that is known."""
        return None

    @property
    def problems(self) -> list[Problem]:
        return []

    @abstractmethod
    def report(self, host: agent_pb2.Host) -> None:
        """Fills in the kind's own fields."""
