"""Gives the stacks of one part of a profile their names and labels.

The symbolizer names kernel and native frames, and each runtime puts its own among them. A stack
keeps its name for later intervals, unless something that may still come would improve on it: a
symbol table, a runtime's record, or a newer list of generated code.
"""

import time
from collections.abc import Callable

from fleetprof.profiles.labels import Labels, Pod, process_labels
from fleetprof.profiles.model import Stack
from fleetprof_agent.accounting.quality import Quality
from fleetprof_agent.collectors.registry import COLLECTORS
from fleetprof_agent.collectors.stacks import Addresses, RawStack
from fleetprof_agent.pipeline.parts import IntervalPart
from fleetprof_agent.pipeline.quality import QualityCounter
from fleetprof_agent.symbols.generated import Sampled
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.system.host import monotonic_at
from fleetprof_agent.worker.pending import Pending


class Naming:
    """Nothing here waits. Symbols are asked for once it is known which frames the stacks have."""

    def __init__(self, symbolizer: Symbolizer, part: IntervalPart) -> None:
        self._collector = COLLECTORS[part.interval.kind]
        self._symbolizer, self._part = symbolizer, part
        self._profile = part.policy, part.interval.kind
        self._awaited = [raw for raw in part.counts if not raw.is_finished]
        self._unfinished: set[RawStack] = set()
        self._unnamed: dict[RawStack, Addresses] = {}
        self._pending: Pending | None = None
        self._has_symbols = False
        start_ns = monotonic_at(part.interval.start_ns)
        end_ns = min(start_ns + part.interval.duration_ns, time.monotonic_ns())
        self._span = Sampled(start_ns, end_ns)

    def has_stacks(self) -> bool:
        """Whether those that are unwound late have been."""
        while self._awaited and self._awaited[-1].is_finished:
            self._awaited.pop()
        return not self._awaited

    def request_symbols(self) -> None:
        self._unfinished = {raw for raw in self._awaited if not raw.is_finished}
        part, symbolizer = self._part, self._symbolizer
        self._unnamed = unnamed = {raw: raw.decode() for raw in part.counts if raw.named is None}
        if unnamed:
            self._pending = symbolizer.prepare(
                ((raw.image, each.kernel, each.user) for raw, each in unnamed.items()), part.uid
            )
            for raw, each in unnamed.items():
                if raw.image and _may_be_whole(each):
                    symbolizer.entries.request(raw.image, each.user, self._pending)
            symbolizer.note_waiting(
                (raw.image, each.user, self._samples(part.counts[raw]))
                for raw, each in unnamed.items()
                if raw.image
            )
            namers = {
                (namer, raw.image)
                for raw, each in unnamed.items()
                if each.runtime_words and raw.runtimes and raw.image
                for namer in raw.runtimes.namers_of(each.runtime_words)
            }
            for runtimes, image in {
                (raw.runtimes.node, raw.image)
                for raw, each in unnamed.items()
                if each.runtime_words and raw.runtimes and raw.image
            }:
                runtimes.wait_for_files(image, self._pending)
            for namer, image in namers:
                namer.prepare(image, self._pending)

    def has_symbols(self) -> bool:
        """Whether all that it asked for has come, or failed."""
        self._has_symbols = self._pending is None or self._pending.advance()
        return self._has_symbols

    def finish(self, pod_of: Callable[[int], Pod | None]) -> tuple[Quality, dict[RawStack, Stack]]:
        """Fills in the part's interval. The names are returned only if it has some to export."""
        part, named = self._part, {}
        pods = {each: pod_of(each) for each in {raw.cgroup_id for raw in part.counts}}
        up_to_date: dict[int, Labels] = {}
        counter = QualityCounter(self._symbolizer, part.uid)
        if paths := self._symbolizer.outdated_paths():
            self._bring_up_to_date(paths)
        counts, timeline = part.interval.counts, part.interval.timeline
        for raw, count in part.counts.items():
            pod = pods[raw.cgroup_id]
            stack = raw.named or self._name(raw, pod)
            # More may be known of a pod by now than when the stack was first named.
            if pod and stack.labels is not up_to_date.get(raw.cgroup_id):
                if pod != stack.pod:
                    labels = process_labels(stack.process, stack.pid, pod, **dict(raw.labels))
                    stack = Stack(stack.frames, labels)
                    raw.named = raw.named and stack
                up_to_date[raw.cgroup_id] = stack.labels
            if part.exported:
                named[raw] = stack
            counter.add(raw, stack, self._samples(count))
            # Hashing a stack is dear, and most are new to the interval.
            known = len(counts)
            earlier = counts.setdefault(stack, count)
            if len(counts) == known:
                counts[stack] = earlier + count
            if part.timeline:
                timeline.setdefault(stack, []).extend(part.timeline[raw])
        part.interval.late_names = self._symbolizer.early.late_names(self._profile)
        return counter.quality, named

    def _bring_up_to_date(self, paths: set[str]) -> None:
        for raw in self._part.counts:
            may_be = raw.nameless is None or any(path in paths for path, _ in raw.nameless.places)
            if may_be and raw.named and raw.image:
                frames = self._symbolizer.up_to_date(raw.image, raw.named.frames)
                raw.named, raw.nameless = raw.named.with_frames(frames), None

    def _name(self, raw: RawStack, pod: Pod | None) -> Stack:
        each = self._unnamed[raw]
        entries, image = self._symbolizer.entries, raw.image
        if image and _may_be_whole(each) and (kept := entries.frames_to_entry(image, each.user)):
            each = each._replace(user=each.user[:kept], truncated=False, reached_null=True)
        frames = self._symbolizer.name(
            image, each.kernel, each.user, each.truncated, each.reached_null, self._sampled(raw)
        )
        is_early = self._symbolizer.early.note(self._profile, frames)
        is_lasting = self._has_symbols and not is_early
        if each.runtime_words and raw.runtimes:
            kernel, user = frames[: len(each.kernel)], frames[len(each.kernel) :]
            user, is_final = raw.runtimes.interleave(raw.image, user, each.runtime_words)
            frames, is_lasting = kernel + user, is_lasting and is_final
        is_lasting = is_lasting and self._symbolizer.is_lasting(raw.image, frames)
        frames = self._collector.trim(frames)
        stack = Stack(frames, process_labels(each.process, each.pid, pod, **dict(raw.labels)))
        raw.named = stack if is_lasting and raw not in self._unfinished else None
        return stack

    def _sampled(self, raw: RawStack) -> Sampled:
        first_ns, span = raw.first_sampled_ns, self._span
        return Sampled(first_ns, span.until_ns, True) if first_ns >= span.since_ns else span

    def _samples(self, count: int) -> int:
        return round(count / self._collector.count_per_sample) or 1


def _may_be_whole(stack: Addresses) -> bool:
    """Though the kernel could not tell, having only frame pointers to go by."""
    return not (stack.by_tables or stack.reached_null)
