"""The order in which waiting tasks get the worker: by namespace, and then by samples waiting.

The next slice goes to the namespace that has had least lately, so a newcomer goes before one with
a backlog. Processes outside pods share one turn, and the kernel has its own. A file that several
namespaces need waits in each of them. It does no I/O and reads no clock.
"""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from fleetprof_agent.worker.tasks import Task

KERNEL_TURN = "[kernel]"
MAX_WAITING = 8192
"""Split evenly among the namespaces that have any."""
HALF_LIFE_S = 60.0


class Fading(NamedTuple):
    """An amount that halves every HALF_LIFE_S."""

    amount: float = 0.0
    since_s: float = 0.0

    def at(self, now_s: float) -> float:
        return self.amount * math.exp2(min(self.since_s - now_s, 0) / HALF_LIFE_S)

    def plus(self, more: float, now_s: float) -> "Fading":
        return Fading(self.at(now_s) + more, now_s)


class Candidate(NamedTuple):
    task: Task
    namespace: str
    used_s: float
    """What the namespace has had lately."""


class FairQueue:
    def __init__(self) -> None:
        self.tasks: dict[Hashable, Task] = {}
        self._waiting: dict[str, dict[Task, Fading]] = {}
        """By namespace, with the samples of its own that wait for each task."""
        self._used_s: dict[str, Fading] = {}

    def add(self, task: Task, namespace: str, now_s: float, samples: int = 0) -> bool:
        """Also for a task that is there already. False if the namespace has too many."""
        waiting = self._waiting.setdefault(namespace, {})
        is_full = len(waiting) >= max(MAX_WAITING // len(self._waiting), 1)
        if is_full and task not in waiting:
            return False
        self.tasks[task.key] = task
        waiting[task] = waiting.get(task, Fading()).plus(samples, now_s)
        return True

    def remove(self, task: Task) -> None:
        del self.tasks[task.key]
        for waiting in self._waiting.values():
            waiting.pop(task, None)
        self._waiting = {name: each for name, each in self._waiting.items() if each}

    def charge(self, namespace: str, spent_s: float, now_s: float) -> None:
        if namespace not in self._used_s:
            self._used_s = {n: used for n, used in self._used_s.items() if used.at(now_s) > 1e-3}
        self._used_s[namespace] = self._used_s.get(namespace, Fading()).plus(spent_s, now_s)

    def in_order(self, now_s: float) -> Iterator[Candidate]:
        """Within a namespace, the most samples for each byte to be read come first.

        A namespace has at most one large and one small task under way, since each holds memory.
        """
        used_s = {name: self._used_s.get(name, Fading()).at(now_s) for name in self._waiting}
        for namespace in sorted(used_s, key=used_s.__getitem__):
            waiting = self._waiting[namespace]
            under_way = {task.is_large for task in waiting if task.is_started}
            ranks = {
                task: (-(1 + samples.at(now_s)) / task.size, not task.kind.urgent)
                for task, samples in waiting.items()
                if task.is_started or task.is_large not in under_way
            }
            for task in sorted(ranks, key=ranks.__getitem__):
                yield Candidate(task, namespace, used_s[namespace])
