"""A value that changes over time, and is unknown wherever none was set."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple, Protocol, Self, TypeVar

OPEN = 1 << 62
"""The end of what holds until further notice."""

Value = tuple[str, ...]

_END = attrgetter("end_ns")


class Entry(NamedTuple):
    start_ns: int
    end_ns: int
    value: Value


class _Span(Protocol):
    @property
    def end_ns(self) -> int: ...

    def _replace(self, *, end_ns: int) -> Self: ...


_S = TypeVar("_S", bound=_Span)


def joined(spans: Iterable[_S], continues: Callable[[_S, _S], bool]) -> list[_S]:
    """Takes them in order. One that continues the one before only moves that one's end."""
    result: list[_S] = []
    for span in spans:
        if result and continues(result[-1], span):
            result[-1] = result[-1]._replace(end_ns=span.end_ns)
        else:
            result.append(span)
    return result


class Timeline:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        """In order. None overlap, and no two that touch are equal."""

    @property
    def open_entry(self) -> Entry | None:
        return self.entries[-1] if self.entries and self.entries[-1].end_ns == OPEN else None

    def entry_at(self, ns: int) -> Entry | None:
        at = bisect_right(self.entries, ns, key=_END)
        return self.entries[at] if at < len(self.entries) and self.entries[at][0] <= ns else None

    def at(self, ns: int) -> Value | None:
        entry = self.entry_at(ns)
        return entry.value if entry else None

    def parts(self, start_ns: int, end_ns: int) -> Iterator[tuple[int, int, Value | None]]:
        """The whole span, cut wherever the value changes."""
        at, entries = bisect_right(self.entries, start_ns, key=_END), self.entries
        while start_ns < end_ns:
            value: Value | None
            if at < len(entries) and entries[at].start_ns <= start_ns:
                until_ns, value = entries[at][1:]
                at += 1
            else:
                until_ns, value = entries[at].start_ns if at < len(entries) else end_ns, None
            yield start_ns, min(until_ns, end_ns), value
            start_ns = until_ns

    def set(self, start_ns: int, end_ns: int, value: Value | None) -> bool:
        """None makes the span unknown again. Returns whether anything changed."""
        if all(old == value for _, _, old in self.parts(start_ns, end_ns)):
            return False
        first = bisect_right(self.entries, start_ns - 1, key=_END)
        last = bisect_right(self.entries, end_ns, key=_END) + 1
        near = self.entries[first:last]
        parts = [
            *(Entry(a, min(b, start_ns), old) for a, b, old in near if a < start_ns),
            *([] if value is None else [Entry(start_ns, end_ns, value)]),
            *(Entry(max(a, end_ns), b, old) for a, b, old in near if b > end_ns),
        ]
        self.entries[first:last] = joined(parts, lambda a, b: a[1:] == (b.start_ns, b.value))
        return True

    def drop_before(self, ns: int) -> None:
        """An entry that reaches past `ns` stays whole."""
        del self.entries[: bisect_right(self.entries, ns, key=_END)]
