"""The kinds of profile, each with a descriptor of what it measures.

File formats, merges, the store, exporters and reporters read `kind.type`, and never ask which kind
they hold. So a new kind is one more member of ProfileKind.

A sample has one number. Where a kind has several values, such as allocated and retained bytes, the
sample's label `value` names the one that it counts, and a sample without that label counts the
first. Whatever groups by labels then keeps the values apart, with no case of its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from fleetprof.profiles.labels import STATE

SLEEPING, UNINTERRUPTIBLE, RUNNABLE = STATES = ("sleeping", "uninterruptible", "runnable")
"""Why a thread is off the CPU. A runnable one is waiting for a CPU."""


class Value(NamedTuple):
    """Named as pprof and OTLP name a sample type."""

    name: str
    unit: str
    is_snapshot: bool = False
    """It is a level at an interval's end: a later interval replaces it, and does not add to it."""


@dataclass(frozen=True)
class ProfileType:
    title: str
    """As in "an on-CPU profile"."""
    values: tuple[Value, ...]
    """What a sample can count. Reports show the first."""
    events: str
    """What the ledger counts, in the plural."""
    series_name: str
    """Pyroscope's `__name__`."""
    json_key: str
    """Of the ledger, in a report as JSON."""
    remedies: Mapping[str, str]
    """What to do about drops, by their cause."""
    why_none: str
    """Why a profile that lost nothing is empty. A template that is given `time` and `ledger`."""
    flag: str = ""
    """What chooses it in `fetch` and `profile`. Empty for the default."""
    flag_help: str = ""
    period: Value | None = None
    """What a timer's period measures, if a timer takes the samples."""
    rate_fields: tuple[str, ...] = ("frequency_hz",)
    """Those of an Interval that say how densely it was sampled."""
    skipped_fields: tuple[str, ...] = ()
    """Those of a Ledger that count the targets' events that were passed over on purpose."""
    leaf_label: str = ""
    """A label that every sample has. Reports draw it at the leaf, and share the total out by it."""
    leaf_values: tuple[str, ...] = ()
    ends_in_kernel: bool = False
    """Every stack ends in the same kernel code, so self time goes to the user's innermost frame."""

    @property
    def is_periodic(self) -> bool:
        """Each event then counts 1. Otherwise it has a weight, which its timestamp carries too."""
        return self.period is not None

    @property
    def has_snapshots(self) -> bool:
        return any(value.is_snapshot for value in self.values)

    def value_named(self, name: object) -> Value:
        """The first, for a sample that names none."""
        return next((value for value in self.values if value.name == name), self.values[0])


_ON_CPU = ProfileType(
    title="on-CPU",
    values=(Value("samples", "count"),),
    events="samples",
    series_name="process_cpu",
    json_key="samples",
    remedies={
        "mapFull": "raise collection.maxStacks or shorten collection.interval",
        "bufferFull": "lower sampling.frequencyHz or sampling.stackDepth, narrow the target, "
        "or in Stream mode raise collection.bufferPages",
        "missed": "lower sampling.frequencyHz",
    },
    why_none="the targets weren't on a CPU at any tick in {time}. Nothing was lost. Time spent "
    "waiting shows only in an off-CPU profile: add OffCPU to the policy's profiles, or record with "
    "--profiles OffCPU.",
    period=Value("cpu", "nanoseconds"),
)
_OFF_CPU = ProfileType(
    title="off-CPU",
    values=(Value("off_cpu", "nanoseconds"),),
    events="blocks",
    series_name="off_cpu",
    json_key="offCPU",
    flag="--off-cpu",
    flag_help="Where threads wait, not where they run.",
    remedies=dict.fromkeys(
        _ON_CPU.remedies,
        "raise offCPU.minBlock, narrow the target, or raise collection.maxStacks "
        "(in Stream mode, collection.bufferPages)",
    ),
    why_none="no target left a CPU for long enough in {time} ({ledger.short:,} blocks were shorter "
    "than offCPU.minBlock).",
    rate_fields=("min_block_ns", "one_in"),
    skipped_fields=("short", "thinned"),
    leaf_label=STATE,
    leaf_values=STATES,
    ends_in_kernel=True,
)


class ProfileKind(StrEnum):
    """Spelt as in a policy's `spec.profiles`. File names have it in lower case."""

    type: ProfileType

    ON_CPU = "OnCPU", _ON_CPU
    OFF_CPU = "OffCPU", _OFF_CPU

    def __new__(cls, name: str, type: ProfileType = _ON_CPU) -> "ProfileKind":
        kind = str.__new__(cls, name)
        kind._value_, kind.type = name, type
        return kind


DEFAULT_KIND = ProfileKind.ON_CPU
"""What a policy takes, and a command reads, unless it is told otherwise."""
