"""speedscope's own format. A Stream profile gives a timeline for each thread."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from fleetprof import __version__
from fleetprof.base.escaping import printable
from fleetprof.profiles.model import SAMPLES, Frame, Interval, Profile, Stack
from fleetprof_client.reporters.totals import TIME, Totals, with_leaf
from fleetprof_client.reporters.wording import title

Moment = tuple[int, int, Stack]
"""A sample's time, its period, and its stack. Or an event's end and its length."""


class Timelines:
    def __init__(self, skip_lossy: bool) -> None:
        self._skip_lossy = skip_lossy
        self.threads = defaultdict[tuple[str, str, int], list[Moment]](list)
        """By node, process and thread."""

    def add(self, profile: Profile) -> None:
        for interval in profile.intervals:
            node = interval.parts[0].node if interval.parts else profile.node
            if not (self._skip_lossy and interval.ledger.dropped):
                for stack, moments in interval.timeline.items():
                    shown, process = with_leaf(stack, interval.kind.type), stack.process
                    for entry in moments:
                        key = (node, process, entry[1])
                        self.threads[key].append((*_end_and_length_ns(interval, entry), shown))

    def rewrite(self, rewrite: Callable[[Stack], Stack]) -> None:
        rewrite = functools.cache(rewrite)
        for moments in self.threads.values():
            moments[:] = [(at_ns, length_ns, rewrite(stack)) for at_ns, length_ns, stack in moments]


def _end_and_length_ns(interval: Interval, entry: tuple[int, ...]) -> tuple[int, int]:
    if interval.kind.type.is_periodic:
        return entry[0], 10**9 // interval.frequency_hz
    is_time = interval.kind.type.values[0].unit == "nanoseconds"
    length_ns = entry[2] // interval.one_in if is_time else 0
    return entry[0] + length_ns, length_ns


def speedscope_json(totals: Totals, timelines: Timelines) -> str:
    numbers: dict[Frame, int] = {}

    def path_of(stack: Stack) -> list[int]:
        root = [Frame(stack.process)] if stack.process else []
        frames = (*root, *(frame.function for frame in reversed(stack.frames)))
        return [numbers.setdefault(frame, len(numbers)) for frame in frames]

    weighed = [*totals.weights().items()]
    for cause, weight in totals.dropped_weights().items():
        weighed.append((Stack((Frame(f"[{cause}]"), Frame("[dropped]"))), weight))
    rates_hz = totals.frequencies_hz
    scale, unit = (1e9 / rates_hz[-1], "nanoseconds") if rates_hz else (1, "none")
    if totals.scale.unit in (TIME.unit, "bytes"):
        scale, unit = 1, totals.scale.unit
    # Ticks come a little early or late. A block's ends are exact.
    slack = 1.5 if totals.type.is_periodic else 1
    lossy = " LOSSY" if totals.kept.ledger.dropped else ""
    lossy += " PARTIAL" if totals.coverage.missing else ""
    profiles = [
        _sampled(
            f"all {printable(totals.unit) if totals.unit != SAMPLES else 'threads'}{lossy}",
            unit,
            [(path_of(stack), totals.rounded(weight * scale)) for stack, weight in weighed],
        )
    ]
    origin_ns = min(
        (at - period for each in timelines.threads.values() for at, period, _ in each), default=0
    )
    for (node, process, thread), moments in sorted(timelines.threads.items()):
        samples: list[tuple[list[int], float]] = []
        reached_ns = origin_ns
        for time_ns, period_ns, stack in sorted(moments, key=lambda moment: moment[0]):
            # An empty stack is how the format says that there is nothing to show.
            if time_ns - reached_ns > slack * period_ns:
                samples.append(([], time_ns - period_ns - reached_ns))
                reached_ns = time_ns - period_ns
            samples.append((path_of(stack), time_ns - reached_ns))
            reached_ns = time_ns
        name = printable(f"{process} thread {thread} on {node}{lossy}")
        profiles.append(_sampled(name, "nanoseconds", samples))
    frames = [
        {"name": printable(frame.name), "file": printable(frame.file or frame.binary)}
        for frame in numbers
    ]
    document = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "name": title(totals),
        "exporter": f"fleetprof@{__version__}",
        "shared": {"frames": frames},
        "profiles": profiles,
    }
    return json.dumps(document, separators=(",", ":"))


def _sampled(name: str, unit: str, samples: list[tuple[list[int], float]]) -> dict[str, Any]:
    weights = [weight for _, weight in samples]
    return {
        "type": "sampled",
        "name": name,
        "unit": unit,
        "startValue": 0,
        "endValue": sum(weights),
        "samples": [path for path, _ in samples],
        "weights": weights,
    }
