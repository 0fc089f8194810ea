"""A sample's labels: all that it says besides its frames.

A label is added where it is read, as `labels.updated({"thread": name})`. Both file formats, every
merge and the resampling carry whatever labels there are, so one that a later release wrote is kept
too. Grouping and filtering are `Interval.relabelled`, `Interval.where` and `totals_by`.

Many stacks share one set of labels. So make a set once for each process, and in a loop over stacks
key a cache by the set: reading a label takes a search.
"""

import functools
from collections.abc import Container, Mapping
from typing import NamedTuple

Label = str | int
"""A label's value. As in pprof, one that is empty or zero is the same as none."""


class Pod(NamedTuple):
    """Where in the cluster a sample was taken. What is not known is empty."""

    namespace: str = ""
    name: str = ""
    container: str = ""
    image: str = ""
    workload_kind: str = ""
    workload: str = ""
    revision: str = ""
    namespace_uid: str = ""


POD_LABELS = ("namespace", "pod", *Pod._fields[2:])
"""The names of a Pod's fields as labels."""
PROCESS, PID, STATE = "process", "pid", "state"
EXPORT = "export"
"""Only in an agent's store: whose the sample is, if its policy exports it."""
VALUE = "value"
"""Which of its kind's values the sample counts, if not the first."""

LEADING = (PROCESS, PID, STATE, *POD_LABELS, EXPORT)
"""These come first in a set, in this order. The others follow by name."""
_RANKS = {name: rank for rank, name in enumerate(LEADING)}


class Labels(NamedTuple):
    """Made by `of` or `parse`, so that equal sets are equal tuples, and share their `names`."""

    names: tuple[str, ...] = ()
    values: tuple[Label, ...] = ()

    @staticmethod
    def of(pod: Pod | None = None, /, **labels: Label) -> "Labels":
        return _packed(dict(zip(POD_LABELS, pod, strict=True)) | labels if pod else labels)

    @staticmethod
    def parse(labels: Mapping[str, Label]) -> "Labels":
        """From a file, where a label may have the wrong type. Raises ValueError."""
        return _packed(
            {
                name: (int if name == PID else str)(value) if name in _RANKS else value
                for name, value in labels.items()
                if value
            }
        )

    def get(self, name: str) -> Label:
        """Empty if there is none."""
        return self.values[self.names.index(name)] if name in self.names else ""

    def text(self, name: str) -> str:
        return str(self.get(name))

    def as_dict(self) -> dict[str, Label]:
        return dict(zip(*self, strict=True))

    def updated(self, labels: Mapping[str, Label]) -> "Labels":
        return _packed({**self.as_dict(), **labels})

    def with_pod(self, pod: Pod | None) -> "Labels":
        return self.updated(dict(zip(POD_LABELS, pod or Pod(), strict=True)))

    def only(self, names: Container[str]) -> "Labels":
        return _packed({name: value for name, value in self.as_dict().items() if name in names})

    def without(self, *names: str) -> "Labels":
        return self.updated(dict.fromkeys(names, ""))

    def split(self) -> tuple[Label, Label, "Labels"]:
        """The process, the PID, and the rest, which many processes have in common."""
        names, values = self
        has_process, has_pid = PROCESS in names, PID in names
        rest = _rest(names, values[has_process + has_pid :])
        return values[0] if has_process else "", values[has_process] if has_pid else 0, rest

    def of_process(self, process: str, pid: int) -> "Labels":
        """Undoes `split`."""
        names = (PROCESS,) * bool(process) + (PID,) * bool(pid) + self.names
        values = (process,) * bool(process) + (pid,) * bool(pid) + self.values
        return Labels(_in_order(names), values)

    @property
    def pod(self) -> Pod | None:
        return _pod_in(self.split()[2])


@functools.lru_cache(256)
def process_labels(process: str, pid: int, pod: Pod | None = None, **others: Label) -> Labels:
    """The same object for the stacks of one process, however far apart they are named."""
    return Labels.of(pod, process=process, pid=pid, **others)


def _packed(labels: Mapping[str, Label]) -> Labels:
    names = _in_order(tuple([name for name, value in labels.items() if value]))
    return Labels(names, tuple(map(labels.__getitem__, names)))


@functools.lru_cache(256)
def _in_order(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: (_RANKS.get(name, len(_RANKS)), name)))


@functools.lru_cache(256)
def _rest(names: tuple[str, ...], last_values: tuple[Label, ...]) -> Labels:
    return Labels(names[len(names) - len(last_values) :], last_values)


@functools.lru_cache(256)
def _pod_in(labels: Labels) -> Pod | None:
    pod = Pod._make(map(labels.text, POD_LABELS))
    return pod if any(pod) else None
