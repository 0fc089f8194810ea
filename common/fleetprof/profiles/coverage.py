"""What a profile that was fetched from many nodes says of them: whose it holds, and whose not."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fleetprof.base.escaping import printable
from fleetprof.base.listing import some
from fleetprof.profiles.ledger import Ledger

_MAX_NAMED = 8
_MAX_CAUSES = 6
_MAX_TOLD_APART = 3
_TEXT_KEYS, _TIME_KEYS = ("node", "reason", "message"), ("startNs", "endNs", "lostNs")


class Part(NamedTuple):
    """One node's share of an interval. The parts' ledgers add up to the interval's."""

    node: str
    duration_ns: int
    replica_ns: int
    """The time that was sampled, once for each pod that ran in it."""
    ledger: Ledger


class Missing(NamedTuple):
    """Samples that were asked for, may have been taken, and are not in the profile."""

    node: str
    """Empty where it is not known whose they are."""
    reason: str
    """One CamelCase word."""
    message: str
    """What follows the node's name, such as "did not answer"."""
    start_ns: int = 0
    end_ns: int = 0
    lost_ns: int = 0
    """How much of the time between those two it is. All are zero for a node's whole answer."""

    def to_json(self) -> dict[str, Any]:
        times = zip(_TIME_KEYS, self[3:], strict=True) if self.lost_ns else ()
        return dict(zip(_TEXT_KEYS, self, strict=False)) | dict(times)

    @classmethod
    def from_json(cls, entry: Any) -> "Missing":
        node, reason, message = _texts(entry[key] for key in _TEXT_KEYS)
        times_ns = [entry.get(key, 0) for key in _TIME_KEYS]
        if any(type(each) is not int for each in times_ns):
            raise TypeError
        return cls(node, reason, message, *times_ns)


@dataclass(frozen=True, slots=True)
class Coverage:
    narrowed: tuple[str, ...] = ()
    """What was asked for, such as "pod web-1"."""
    missing: tuple[Missing, ...] = ()
    notes: tuple[str, ...] = ()
    """What the reader should know, though no sample is lost by it."""

    def __add__(self, other: "Coverage") -> "Coverage":
        return Coverage(
            tuple(dict.fromkeys(self.narrowed + other.narrowed)),
            tuple(dict.fromkeys(self.missing + other.missing)),
            tuple(dict.fromkeys(self.notes + other.notes)),
        )

    def to_json(self) -> dict[str, Any]:
        """Without what is empty, so that a node's own profile has none of it."""
        missing = [each.to_json() for each in self.missing]
        document = {"narrowed": self.narrowed, "missing": missing, "notes": self.notes}
        return {key: value for key, value in document.items() if value}

    @classmethod
    def from_json(cls, document: Any) -> "Coverage":
        """Raises TypeError, KeyError or AttributeError if it is malformed."""
        missing = document.get("missing", ())
        return cls(
            _texts(document.get("narrowed", ())),
            tuple(map(Missing.from_json, missing)),
            _texts(document.get("notes", ())),
        )


def _texts(values: Iterable[object]) -> tuple[str, ...]:
    found = tuple(values)
    if not all(isinstance(value, str) for value in found):
        raise TypeError
    return tuple(map(str, found))


def by_cause(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """A phrase for each cause, after the nodes that have it. Takes each node and its cause."""
    nodes = defaultdict[str, list[str]](list)
    for node, cause in pairs:
        nodes[cause] += filter(None, [node])
    return [
        printable(f"{some_names(names)}: {cause}" if names else cause)
        for cause, names in nodes.items()
    ]


def some_names(names: Iterable[str]) -> str:
    return some(sorted(set(names)), _MAX_NAMED)


def describe_missing(missing: Iterable[Missing]) -> str:
    """The largest losses first. Of many nodes with gaps for one reason, only the worst is told."""
    whole, by_reason = [], defaultdict[str, list[Missing]](list)
    for each in sorted(missing, key=lambda each: -each.lost_ns):
        if each.lost_ns:
            by_reason[each.reason].append(each)
        else:
            whole.append((each.node, each.message))
    causes = by_cause(whole)
    for own in by_reason.values():
        if len(own) <= _MAX_TOLD_APART:
            causes += (printable(f"{each.node or 'every node'} {each.message}") for each in own)
        else:
            names = some_names(each.node for each in own)
            causes.append(printable(f"of {names}, the worst, {own[0].node}, {own[0].message}"))
    more = len(causes) - _MAX_CAUSES
    return "; ".join(causes[:_MAX_CAUSES]) + (f"; and {more:,} more causes" if more > 0 else "")
