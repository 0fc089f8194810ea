"""What a profile carries beyond pprof's own fields, as JSON in one of its comments.

    #fleetprof {"version": 2, "type": "OnCPU", "policy": "checkout", "node": "worker-1",
      "intervals": [{"startNs": 1767607200000000000, "durationNs": 10000000000, "frequencyHz": 19,
        "ticks": 220, "filtered": 30, "recorded": 190, "mapFull": 0, "bufferFull": 0, "missed": 0}],
      "mappingKinds": {"3": "kernel", "4": "marker"}}

A kind's `rate_fields` and `skipped_fields` are further keys of an interval. Its samples must add up
to `recorded`, or where they have weights to a total of its own, since there is no telling what a
file lost once another tool has filtered it. In version 1 a named frame has its function's offset.

A key that is not known here makes no file unreadable. A higher version or an unknown type does.
"""

import functools
import json
from dataclasses import dataclass
from typing import Any

from fleetprof.errors import BadInputError
from fleetprof.profiles.coverage import Coverage, Part
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.labels import Pod
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import FrameKind, Interval, Profile

VERSION = 3
"""Only a partial profile has it, so that a reader that would take one for whole refuses it."""
# pprof doesn't display a comment that starts with "#".
PREFIX = "#fleetprof "

_LEDGER_FIELDS = ("ticks", "filtered", "recorded", "map_full", "buffer_full", "missed")
_TOTAL_KEYS = {"nanoseconds": "totalNs"}


class NewerVersionError(BadInputError):
    """The file may well be sound, and the release that wrote it can read it."""

    def __init__(self, source: str, what: str) -> None:
        super().__init__(f"{source} has {what}. Upgrade fleetprof.")


def check_version(source: str, version: int, known: int) -> None:
    if version > known:
        what = f"format version {version}, and this fleetprof reads up to version {known}"
        raise NewerVersionError(source, what)


@dataclass(frozen=True, slots=True)
class Header:
    profile: Profile
    """When read, its intervals have no counts yet."""
    kinds: dict[int, FrameKind]
    """By mapping id. A mapping that is not here is native code."""
    totals: tuple[int, ...] = ()
    """When read, what each interval's counts must add up to."""


def format_header(header: Header) -> str:
    profile = header.profile
    document = {
        "version": VERSION if profile.coverage.missing else 2 if profile.exact_offsets else 1,
        "type": profile.kind,
        "policy": profile.policy,
        "node": profile.node,
        "intervals": [_interval_to_json(interval) for interval in profile.intervals],
        "mappingKinds": header.kinds,
        **profile.coverage.to_json(),
        **({} if profile.exact_offsets else {"exactOffsets": False}),
    }
    return PREFIX + json.dumps(document, separators=(",", ":"))


def parse_header(comment: str, source: str) -> Header:
    """Raises ValueError if it is malformed. Unknown keys are ignored, so that keys can be added."""
    try:
        document = json.loads(comment.removeprefix(PREFIX))
        check_version(source, version := _number(document, "version", least=1), VERSION)
        if document["type"] not in list(ProfileKind):
            what = f"a type of profile that this fleetprof does not know, {document['type'][:40]!r}"
            raise NewerVersionError(source, what)
        of_kind = ProfileKind(document["type"])
        policy, node = document["policy"], document["node"]
        if not isinstance(policy, str) or not isinstance(node, str):
            raise TypeError
        intervals = [_interval_from_json(entry, of_kind) for entry in document["intervals"]]
        totals = tuple(_number(entry, _total_key(of_kind)) for entry in document["intervals"])
        kinds = {int(key): FrameKind(kind) for key, kind in document["mappingKinds"].items()}
        coverage = Coverage.from_json(document)
    except (KeyError, TypeError, AttributeError, RecursionError, json.JSONDecodeError):
        raise ValueError("its header is malformed") from None
    exact = version > 1 and document.get("exactOffsets") is not False
    profile = Profile(policy, node, intervals, exact, kind_if_empty=of_kind, coverage=coverage)
    return Header(profile, kinds, totals)


@functools.cache
def _key(field: str) -> str:
    first, *others = field.split("_")
    return first + "".join(map(str.title, others))


def _total_key(kind: ProfileKind) -> str:
    if kind.type.is_periodic:
        return "recorded"
    return _TOTAL_KEYS.get(kind.type.values[0].unit, "total")


def _ledger_to_json(ledger: Ledger, kind: ProfileKind) -> dict[str, int]:
    return {_key(name): getattr(ledger, name) for name in _LEDGER_FIELDS + kind.type.skipped_fields}


def _ledger_from_json(entry: Any, kind: ProfileKind) -> Ledger:
    names = _LEDGER_FIELDS + kind.type.skipped_fields
    return Ledger(**{name: _number(entry, _key(name)) for name in names})


def _interval_to_json(interval: Interval) -> dict[str, Any]:
    kind = interval.kind
    return {
        "startNs": interval.start_ns,
        "durationNs": interval.duration_ns,
        "frequencyHz": interval.frequency_hz,
        **_ledger_to_json(interval.ledger, kind),
        **({} if interval.cpu_tax is None else {"cpuTax": interval.cpu_tax}),
        **({} if interval.node_tax is None else {"nodeTax": interval.node_tax}),
        **{_key(name): getattr(interval, name) for name in kind.type.rate_fields},
        **({} if kind.type.is_periodic else {_total_key(kind): interval.counts.total()}),
        **_origins_to_json(interval),
        **({} if interval.at_risk is None else {"atRisk": sorted(interval.at_risk)}),
    }


def _origins_to_json(interval: Interval) -> dict[str, Any]:
    # Of the pods in its counts alone: an interval that was filtered must not name the others.
    present = interval.presence_ns() if interval.pod_ns else {}
    pod_ns = {"/".join(pod): present_ns for pod, present_ns in present.items()}
    parts = [
        {"node": part.node, "durationNs": part.duration_ns, "replicaNs": part.replica_ns}
        | _ledger_to_json(part.ledger, interval.kind)
        for part in interval.parts
    ]
    return {key: value for key, value in (("podNs", pod_ns), ("nodes", parts)) if value}


def _interval_from_json(entry: Any, kind: ProfileKind) -> Interval:
    ledger = _ledger_from_json(entry, kind)
    pod_ns = entry.get("podNs", {})
    parts = tuple(_part_from_json(each, kind) for each in entry.get("nodes", ()))
    if parts and sum((part.ledger for part in parts), Ledger()) != ledger:
        raise ValueError("its nodes' ledgers don't add up")
    least = {"frequency_hz": min(ledger.recorded, 1), "one_in": 1}
    rate: dict[str, Any] = {"frequency_hz": 0}
    rate |= {name: _number(entry, _key(name), least.get(name, 0)) for name in kind.type.rate_fields}
    return Interval(
        _number(entry, "startNs"),
        _number(entry, "durationNs"),
        ledger=ledger,
        **rate,
        cpu_tax=_share(entry.get("cpuTax")),
        node_tax=_share(entry.get("nodeTax")),
        kind=kind,
        pod_ns={key.partition("/")[::2]: _number(pod_ns, key) for key in pod_ns},
        parts=parts,
        at_risk=frozenset(map(_pod_from_json, entry["atRisk"])) if "atRisk" in entry else None,
    )


def _share(value: object) -> float | None:
    return value if type(value) is float and 0 <= value <= 1 else None


def _pod_from_json(fields: Any) -> Pod:
    return Pod(*map(str, fields[: len(Pod._fields)]))


def _part_from_json(entry: Any, kind: ProfileKind) -> Part:
    if not isinstance(entry["node"], str):
        raise TypeError
    times_ns = _number(entry, "durationNs"), _number(entry, "replicaNs")
    return Part(entry["node"], *times_ns, _ledger_from_json(entry, kind))


def _number(entry: Any, key: str, least: int = 0) -> int:
    value = entry[key]
    if type(value) is not int or not least <= value < 1 << 63:
        raise ValueError(f"{key} in its header is out of range")
    return value
