"""How good a measurement's stacks are: the share that is whole, the share named, and why."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fleetprof.api import agent_pb2
from fleetprof.api.status import Culprit, Quality
from fleetprof.api.units import format_percent
from fleetprof.verdict.figures import storable

MAX_CULPRITS = 3
MAX_STOP_CAUSES = 16
STEADY_SAMPLES = 50

_FIELD = re.compile(r"\b(?:sampling|collection|budget|offCPU)\.(\w+)(: \w+)?")


class Shares(NamedTuple):
    complete: float
    named: float


def shares_of(measurement: agent_pb2.Measurement) -> Shares | None:
    """None without a sample."""
    quality = measurement.quality
    if not quality.samples:
        return None
    return Shares(
        1 - min((measurement.truncated + measurement.incomplete) / quality.samples, 1),
        min(quality.named_frames / quality.frames, 1) if quality.frames else 0,
    )


def quality_of(measurement: agent_pb2.Measurement) -> Quality | None:
    quality = measurement.quality
    if (shares := shares_of(measurement)) is None:
        return None
    return Quality(
        complete=format_percent(shares.complete),
        named=format_percent(shares.named),
        stopped={stop.cause: storable(stop.samples) for stop in quality.stops},
        culprits=tuple(
            Culprit(
                binary=each.binary,
                reason=each.reason,
                share=format_percent(min(each.samples / quality.samples, 1)),
                message=each.message,
            )
            for each in quality.culprits
        ),
    )


def quality_lines(quality: Quality | None) -> Iterator[str]:
    if quality is not None:
        yield f"{quality.complete} of stacks are complete, and {quality.named} of frames named."
        for each in quality.culprits:
            yield f"{each.binary}, in {each.share} of samples: {each.message}"


def in_flags(message: str, flags: Mapping[str, str]) -> str:
    """An agent's remedy, for the user of a command that has these flags for a policy's fields."""

    def reworded(field: re.Match[str]) -> str:
        if field[1] not in flags:
            return f"{field[0]} (in a policy file)"
        return flags[field[1]] + (field[2] or "").removeprefix(":")

    return _FIELD.sub(reworded, message)
