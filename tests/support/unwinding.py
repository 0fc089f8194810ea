"""Samples workloads, and tells how their stacks came out, from the very first."""

import contextlib
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from unittest import mock

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED
from fleetprof_agent.pipeline.writer import Writer
from tests.support.engine import LiveEngine, spec, tally
from tests.support.workloads import Workloads

most_hz = 10_000
"""Lowered in the guest, where a deep unwind can take as long as a fast timer's whole period."""
most_at_once = 32
"""Lowered in the guest, to one workload for each of its CPUs."""


@dataclass
class Sampled:
    counts: Counter = field(default_factory=Counter)
    stops: Counter = field(default_factory=Counter)

    @property
    def complete_share(self):
        """By the kernel's word and the profile's both: a name alone does not make it so."""
        marked = sum(n for s, n in self.counts.items() if s.frames[-1] in (INCOMPLETE, TRUNCATED))
        return 1 - max(marked, self.stops.total()) / self.counts.total()

    @property
    def chains(self):
        """Leaf first. A run of frames that are not the workload's own is one `*`."""
        return tally(self.counts, _chain)

    def __str__(self):
        broken = {s: n for s, n in self.counts.items() if s.frames[-1] in (INCOMPLETE, TRUNCATED)}
        worst = tally(broken, lambda stack: " ".join(f.name for f in stack.frames[-4:]))
        return f"{self.counts.total()} samples, {dict(self.stops)}: {worst.most_common(8)}"


# What a workload is before its `exec`.
_STARTERS = ("setpriv", "sh")
_OWN = re.compile(
    "leaf|compare|sort_numbers|descend|on_signal|trapping|interrupted|take_signal|read_clock|"
    "read_zeroes|call_library|realigned|in_thread|start_thread_and_wait|use_plugin|run|"
    "call_generated|undescribed.*|unsupported|unreadable|unknown_caller|fork_and_wait|main"
)


def _chain(stack):
    words = []
    for frame in stack.frames:
        is_marker = frame in (INCOMPLETE, TRUNCATED)
        word = frame.name if is_marker or _OWN.fullmatch(frame.name) else "*"
        if word != "*" or words[-1:] != ["*"]:
            words.append(word)
    return " ".join(words)


def bearable(hz=997):
    return min(hz, most_hz)


def unwinding(mode="Auto", depth=512, hz=997, **target):
    made = spec(hz=bearable(hz), depth=depth, kernel=False, **target)
    made["sampling"]["unwind"] = mode
    return made


class SampledNode(contextlib.ExitStack):
    """An engine, and a cgroup for each workload."""

    def __init__(self, **options):
        super().__init__()
        self._options = options
        self._stops = {}
        self._intervals = defaultdict(list)

    def __enter__(self):
        write = Writer._write

        def noting_stops(writer, part, naming):
            stops = self._stops[id(part.interval)] = Counter()
            for raw, count in part.counts.items():
                if (addresses := raw.decode()).stop:
                    stops[addresses.process, addresses.stop] += count
            return write(writer, part, naming)

        self.enter_context(mock.patch.object(Writer, "_write", noting_stops))
        # However busy the machine is, no stack is to be written without its names.
        self.enter_context(mock.patch("fleetprof_agent.pipeline.writer._SYMBOL_WAIT_S", 1e5))
        self.enter_context(mock.patch("fleetprof_agent.runtimes.head_start.MAX_WAIT_S", 1e3))
        self.workloads = self.enter_context(Workloads())
        self.engine = self.enter_context(
            LiveEngine(self.workloads.root, self._keep, **self._options)
        )
        return self

    def _keep(self, name, interval):
        self._intervals[name].append((interval, self._stops.pop(id(interval))))
        self.engine.keep(name, interval)

    @property
    def unwinder(self):
        return self.engine._engine._profiler.kernel.sampler.unwinder

    def start(self, name, *argv):
        workload = self.workloads.hold(name, *argv)
        # Several run at once, and the worker should not wait behind them all.
        os.setpriority(os.PRIO_PROCESS, workload.pid, 19)
        return workload.go()

    def end(self, name):
        (self.workloads.tree.folder(self.workloads.path(name)) / "cgroup.kill").write_text("1")

    def sampled(self, policy, process=None):
        def is_wanted(name):
            return name == process if process else name not in _STARTERS

        found = Sampled()
        for interval, stops in list(self._intervals[policy]):
            found.counts.update({s: n for s, n in interval.counts.items() if is_wanted(s.process)})
            for (name, stop), count in stops.items():
                found.stops += {stop: count * is_wanted(name)}
        return found

    def wait(self, policy, count, **which):
        self.engine.wait(
            lambda: self.sampled(policy, **which).counts.total() >= count, f"samples of {policy}"
        )
        return self.sampled(policy, **which)

    def sample(self, commands, count, process=None, at_once=6, **settings):
        """Runs each command under a policy of its own, until it has `count` samples."""
        names, results, at_once = list(commands), {}, min(at_once, most_at_once)
        for first in range(0, len(names), at_once):
            batch = names[first : first + at_once]
            for name in batch:
                self._intervals.pop(name, None)
                self.start(name, *commands[name])
            paths = {name: [self.workloads.path(name)] for name in batch}
            self.engine.apply(
                **{name: unwinding(cgroups=paths[name], **settings) for name in batch}
            )
            for name in batch:
                results[name] = self.wait(name, count, process=process)
                self.end(name)
            self.engine.apply(**dict.fromkeys(batch))
        return results
