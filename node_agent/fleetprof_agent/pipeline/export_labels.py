"""Gives the label `export` to the samples that their policy exports, as overlap.py chose them.

The label is stored with the sample, so that it can be sent long after its pod is gone.
"""

import sys
from collections import Counter
from collections.abc import Callable, Mapping

from fleetprof.profiles.labels import EXPORT, Labels, Pod
from fleetprof.profiles.model import Stack
from fleetprof_agent.collectors.stacks import RawStack
from fleetprof_agent.pipeline.parts import IntervalPart


def label_exported(
    part: IntervalPart, named: Mapping[RawStack, Stack], label_of: Callable[[Pod | None, int], str]
) -> None:
    """Rewrites the part's interval. A stack that is exported for only some of it becomes two."""
    if not part.exported:
        return
    labelled: dict[tuple[Labels, int], Labels] = {}
    counts: Counter[Stack] = Counter()
    timeline: dict[Stack, list[tuple[int, ...]]] = {}

    def add(stack: Stack, count: int, events: list[tuple[int, ...]]) -> None:
        counts[stack] = counts.get(stack, 0) + count
        if events:
            timeline.setdefault(stack, []).extend(events)

    for raw, count in part.counts.items():
        stack, exported = named[raw], part.exported.get(raw, 0)
        events = part.exported_timeline.get(raw, [])
        if exported:
            if (labels := labelled.get(key := (stack.labels, raw.cgroup_id))) is None:
                label = sys.intern(label_of(stack.pod, raw.cgroup_id))
                labels = labelled[key] = stack.labels.updated({EXPORT: label})
            add(Stack(stack.frames, labels), exported, events)
        if exported < count or not exported:
            others = Counter(part.timeline.get(raw)) - Counter(events) if part.timeline else None
            add(stack, count - exported, list(others.elements()) if others else [])
    part.interval.counts, part.interval.timeline = counts, timeline
