"""Many profiles added up for a report, each interval weighed by its own rate.

Of a periodic kind, a weight is samples at the highest rate: 19 samples at 19 Hz and 997 at 997 Hz
both count as 997. Otherwise it is the value itself, on its Scale. Of a value that is a snapshot,
only the latest of each policy and node counts.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from fleetprof.errors import BadInputError
from fleetprof.profiles.coverage import Coverage
from fleetprof.profiles.kinds import DEFAULT_KIND, ProfileKind, ProfileType
from fleetprof.profiles.labels import PID, PROCESS, Labels
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import SAMPLES, Frame, FrameKind, Interval, Profile, Stack, totals_by


class Scale(NamedTuple):
    """How a value is shown: a unit for functions and one for totals, each with its size."""

    unit: str
    size: float
    total_unit: str
    total_size: float
    total_format: str


TIME = Scale("microseconds", 1e3, "seconds", 1e9, "{:,.3f} s")


@dataclass(slots=True)
class Extent:
    """How much some intervals amount to."""

    intervals: int = 0
    duration_ns: int = 0
    """Summed, so ten nodes for one minute make ten minutes."""
    ledger: Ledger = field(default_factory=Ledger)

    def add(self, interval: Interval) -> None:
        self.intervals += 1
        self.duration_ns += sum(part.duration_ns for part in interval.parts) or interval.duration_ns
        self.ledger += interval.ledger


class Totals:
    def __init__(self, skip_lossy: bool = False) -> None:
        self._skip_lossy = skip_lossy
        self.policies: set[str] = set()
        self.nodes: set[str] = set()
        self.without_ledger: set[str] = set()
        """The files of other tools."""
        self.coverage = Coverage()
        self.unit = SAMPLES
        self.decimals = 0
        self.kind = DEFAULT_KIND
        self.min_blocks_ns: set[int] = set()
        self.thinnings: set[int] = set()
        """Each N of "one event in N"."""
        self.worst_tax: float | None = None
        self.worst_node_tax: float | None = None
        self.replica_ns = 0
        """Time that was sampled, once for each pod that had samples in it, or else for the node."""
        self.kept = Extent()
        self._measure: tuple[str, bool] | None = None
        self.left_out = Extent()
        self.start_ns: int | None = None
        self.end_ns: int | None = None
        self._counts_by_rate = defaultdict[int, Counter[Stack]](Counter)
        self._ledger_by_rate = defaultdict[int, Ledger](Ledger)
        self._snapshots: dict[tuple[str, str], list[Interval]] = {}

    def add(self, profile: Profile) -> None:
        """Raises BadInputError for one that counts something else than those before it."""
        self._check_measure(profile)
        (self.policies if profile.has_ledger else self.without_ledger).add(profile.policy)
        if profile.node:
            self.nodes.add(profile.node)
        self.coverage += profile.coverage
        self.decimals = max(self.decimals, profile.decimals)
        kept = []
        for interval in profile.intervals:
            self.nodes.update(part.node for part in interval.parts)
            if self._skip_lossy and interval.ledger.dropped:
                self.left_out.add(interval)
                continue
            self.kept.add(interval)
            if interval.start_ns or profile.has_ledger:
                if self.start_ns is None or interval.start_ns < self.start_ns:
                    self.start_ns = interval.start_ns
                self.end_ns = max(self.end_ns or 0, interval.start_ns + interval.duration_ns)
            if interval.cpu_tax is not None:
                self.worst_tax = max(self.worst_tax or 0, interval.cpu_tax)
            if interval.node_tax is not None:
                self.worst_node_tax = max(self.worst_node_tax or 0, interval.node_tax)
            if interval.parts:
                self.replica_ns += sum(part.replica_ns for part in interval.parts)
            else:
                self.replica_ns += sum(interval.presence_ns().values()) or interval.duration_ns
            self.min_blocks_ns.add(interval.min_block_ns)
            self.thinnings.add(interval.one_in)
            if interval.frequency_hz or not (self.type.is_periodic and profile.has_ledger):
                self._ledger_by_rate[interval.frequency_hz] += interval.ledger
                kept.append(_first_value(interval))
        if kept and self.type.values[0].is_snapshot:
            kept = self._replace_snapshot((profile.policy, profile.node), kept)
        for interval in kept:
            self._counts_by_rate[interval.frequency_hz].update(interval.counts)

    def stacks(self) -> Iterator[Stack]:
        return chain.from_iterable(self._counts_by_rate.values())

    def rewrite(self, rewrite: Callable[[Stack], Stack]) -> None:
        """Call when all have been added. Stacks that become equal are added up."""
        for frequency_hz, old in self._counts_by_rate.items():
            new = self._counts_by_rate[frequency_hz] = Counter[Stack]()
            for stack, count in old.items():
                new[rewrite(stack)] += count

    @property
    def type(self) -> ProfileType:
        return self.kind.type

    @property
    def scale(self) -> Scale:
        unit = self.type.values[0].unit
        return TIME if unit == "nanoseconds" else Scale(unit, 1, unit, 1, f"{{:,.0f}} {unit}")

    @property
    def counted(self) -> int:
        """The samples, or the sum of their weights in the value's own unit."""
        if self.type.is_periodic:
            return self.kept.ledger.recorded
        return self._counts_by_rate[0].total()

    def amount(self, count: int) -> str:
        """In words, for a part of `counted`."""
        if self.type.is_periodic:
            return self.figure(count)
        return self.scale.total_format.format(count / self.scale.total_size)

    def rounded(self, weight: float) -> float:
        """As exact as the files' own counts. An int, unless they had fractions."""
        return round(weight, self.decimals or None)

    def figure(self, weight: float, separator: str = ",") -> str:
        return (
            f"{weight:{separator}.{self.decimals}f}"
            if self.decimals
            else f"{round(weight):{separator}}"
        )

    def by_leaf_label(self) -> dict[str, int]:
        """`counted`, shared out. Empty for a kind that has no such label."""
        sums = dict.fromkeys(self.type.leaf_values, 0)
        for counts in self._counts_by_rate.values() if self.type.leaf_label else ():
            for value, count in totals_by(counts, self.type.leaf_label).items():
                sums[str(value)] = sums.get(str(value), 0) + count
        return sums

    @property
    def frequencies_hz(self) -> list[int]:
        """In rising order. A rate that caught nothing counts only if none caught anything."""
        ledgers = {hz: ledger for hz, ledger in self._ledger_by_rate.items() if hz}
        return sorted([hz for hz, at in ledgers.items() if at.recorded or at.dropped] or ledgers)

    @property
    def cores_per_replica(self) -> float | None:
        """None where the rate or the length is unknown."""
        cpu_s = sum(ledger.recorded / hz for hz, ledger in self._ledger_by_rate.items() if hz)
        return cpu_s * 1e9 / self.replica_ns if cpu_s and self.replica_ns else None

    def weights(self) -> Mapping[Stack, float]:
        """With one rate, a periodic kind's are plain counts."""
        if not self.type.is_periodic:
            size, counts = self.scale.size, self._counts_by_rate[0]
            return {with_leaf(stack, self.type): count / size for stack, count in counts.items()}
        scales = self._scales()
        if len(scales) == 1:
            return self._counts_by_rate[next(iter(scales))]
        weights = defaultdict[Stack, float](float)
        for frequency_hz, scale in scales.items():
            for stack, count in self._counts_by_rate[frequency_hz].items():
                weights[stack] += count * scale
        return weights

    def dropped_weights(self) -> dict[str, float]:
        """The same for what was lost, by cause. A lost event is taken to be of average weight."""
        if not self.type.is_periodic:
            ledger = self.kept.ledger
            each = self.counted / self.scale.size / max(ledger.recorded, 1) or 1
            return {cause: n * each for cause, n in drops_by_cause(ledger).items() if n}
        weights = defaultdict[str, float](float)
        for frequency_hz, scale in self._scales().items():
            for cause, count in drops_by_cause(self._ledger_by_rate[frequency_hz]).items():
                weights[cause] += count * scale
        return {cause: weight for cause, weight in weights.items() if weight}

    def samples_marked(self, marker: Frame) -> int:
        return sum(
            count
            for counts in self._counts_by_rate.values()
            for stack, count in counts.items()
            if stack.frames[-1:] == (marker,)
        )

    def _replace_snapshot(self, key: tuple[str, str], intervals: list[Interval]) -> list[Interval]:
        """Those to add. A fetch has already left each node only its latest."""
        if not intervals[0].parts:
            intervals = [max(intervals, key=lambda each: each.start_ns)]
        earlier = self._snapshots.get(key, [])
        if any(each.start_ns > intervals[-1].start_ns for each in earlier):
            return []
        for each in earlier:
            self._counts_by_rate[each.frequency_hz] -= each.counts
        self._snapshots[key] = intervals
        return intervals

    def _scales(self) -> dict[int, float]:
        rates = self.frequencies_hz
        return {frequency_hz: rates[-1] / frequency_hz for frequency_hz in rates} or {0: 1}

    def _check_measure(self, profile: Profile) -> None:
        if self._measure and profile.kind is not self.kind:
            raise BadInputError(
                f"{profile.policy} is an {profile.kind.type.title} profile, and the files before "
                "it are not: time on and off the CPU can't be added up. Report each kind apart, as "
                f"with {' and '.join(f'*.{kind.lower()}.pb.gz' for kind in ProfileKind)}."
            )
        self.kind = profile.kind
        unit = profile.unit if self.type.is_periodic else f"{self.scale.unit} {self.type.title}"
        has_rate = profile.has_ledger or all(each.frequency_hz for each in profile.intervals)
        if self._measure not in (None, (unit, has_rate)):
            why = (
                "only one has a rate"
                if unit == self.unit
                else f"it counts {unit}, and they {self.unit}"
            )
            raise BadInputError(
                f"{profile.policy} can't be added to the files before it: {why}. Report it alone."
            )
        self._measure, self.unit = (unit, has_rate), unit


def root_name(labels: Labels) -> str | None:
    """What a stack is drawn under. None in another tool's file, which tells of no process."""
    return labels.text(PROCESS) if labels.get(PROCESS) or labels.get(PID) else None


def with_leaf(stack: Stack, type: ProfileType) -> Stack:
    if not type.leaf_label:
        return stack
    return stack.with_frames((_marker(stack.labels.text(type.leaf_label)), *stack.frames))


@functools.lru_cache(64)
def _marker(name: str) -> Frame:
    return Frame(f"[{name}]", FrameKind.MARKER)


def _first_value(interval: Interval) -> Interval:
    first, *others = interval.kind.type.values
    return interval.where(lambda labels: interval.value_of(labels) == first) if others else interval


def drops_by_cause(ledger: Ledger) -> dict[str, int]:
    """Under the names that the causes have in status."""
    return {"mapFull": ledger.map_full, "bufferFull": ledger.buffer_full, "missed": ledger.missed}
