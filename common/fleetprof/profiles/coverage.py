"""What a profile that was fetched from many nodes says of them: whose it holds, and whose not."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fleetprof.listing import some
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.reporters.escaping import printable

_MAX_NAMED = 8
_MAX_CAUSES = 6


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
        missing = [each._asdict() for each in self.missing]
        document = {"narrowed": self.narrowed, "missing": missing, "notes": self.notes}
        return {key: value for key, value in document.items() if value}

    @classmethod
    def from_json(cls, document: Any) -> "Coverage":
        """Raises TypeError, KeyError or AttributeError if it is malformed."""
        missing = document.get("missing", ())
        return cls(
            _texts(document.get("narrowed", ())),
            tuple(Missing(*_texts(each[key] for key in Missing._fields)) for each in missing),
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
    causes = by_cause((each.node, each.message) for each in missing)
    more = len(causes) - _MAX_CAUSES
    return "; ".join(causes[:_MAX_CAUSES]) + (f"; and {more:,} more causes" if more > 0 else "")
