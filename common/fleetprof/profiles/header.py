"""What a profile carries beyond pprof's own fields, as JSON in one of its comments."""

import json
from dataclasses import dataclass
from typing import Any

from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import FrameKind, Interval, Profile, ProfileKind

VERSION = 2
# pprof doesn't display a comment that starts with "#".
PREFIX = "#fleetprof "

_LEDGER_KEYS = ("ticks", "filtered", "recorded", "mapFull", "bufferFull", "missed")


class NewerVersionError(Exception):
    """Its argument is the file's version."""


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
        "version": VERSION if profile.exact_offsets else 1,
        "type": profile.kind,
        "policy": profile.policy,
        "node": profile.node,
        "intervals": [_interval_to_json(interval) for interval in profile.intervals],
        "mappingKinds": header.kinds,
    }
    return PREFIX + json.dumps(document, separators=(",", ":"))


def parse_header(comment: str) -> Header:
    """Raises ValueError if it is malformed. Unknown keys are ignored, so that keys can be added."""
    try:
        document = json.loads(comment.removeprefix(PREFIX))
        if (version := _number(document, "version", least=1)) > VERSION:
            raise NewerVersionError(version)
        if document["type"] not in list(ProfileKind):
            raise ValueError("it is neither an on-CPU nor an off-CPU profile")
        of_kind = ProfileKind(document["type"])
        policy, node = document["policy"], document["node"]
        if not isinstance(policy, str) or not isinstance(node, str):
            raise TypeError
        intervals = [_interval_from_json(entry, of_kind) for entry in document["intervals"]]
        total = "recorded" if of_kind is ProfileKind.ON_CPU else "totalNs"
        totals = tuple(_number(entry, total) for entry in document["intervals"])
        kinds = {int(key): FrameKind(kind) for key, kind in document["mappingKinds"].items()}
    except (KeyError, TypeError, AttributeError, RecursionError, json.JSONDecodeError):
        raise ValueError("its header is malformed") from None
    profile = Profile(policy, node, intervals, exact_offsets=version > 1, kind_if_empty=of_kind)
    return Header(profile, kinds, totals)


def _interval_to_json(interval: Interval) -> dict[str, float]:
    ledger = interval.ledger
    figures = (
        ledger.ticks,
        ledger.filtered,
        ledger.recorded,
        ledger.map_full,
        ledger.buffer_full,
        ledger.missed,
    )
    return {
        "startNs": interval.start_ns,
        "durationNs": interval.duration_ns,
        "frequencyHz": interval.frequency_hz,
        **dict(zip(_LEDGER_KEYS, figures, strict=True)),
        **({} if interval.cpu_tax is None else {"cpuTax": interval.cpu_tax}),
        **({} if interval.kind is ProfileKind.ON_CPU else _blocks_to_json(interval)),
    }


def _blocks_to_json(interval: Interval) -> dict[str, int]:
    return {
        "short": interval.ledger.short,
        "thinned": interval.ledger.thinned,
        "minBlockNs": interval.min_block_ns,
        "oneIn": interval.one_in,
        "totalNs": interval.counts.total(),
    }


def _interval_from_json(entry: Any, kind: ProfileKind) -> Interval:
    on_cpu = kind is ProfileKind.ON_CPU
    keys = _LEDGER_KEYS if on_cpu else (*_LEDGER_KEYS, "short", "thinned")
    ledger = Ledger(*(_number(entry, key) for key in keys))
    tax = entry.get("cpuTax")
    return Interval(
        _number(entry, "startNs"),
        _number(entry, "durationNs"),
        _number(entry, "frequencyHz", least=1 if ledger.recorded else 0) if on_cpu else 0,
        ledger,
        cpu_tax=tax if type(tax) is float and 0 <= tax <= 1 else None,
        kind=kind,
        min_block_ns=0 if on_cpu else _number(entry, "minBlockNs"),
        one_in=1 if on_cpu else _number(entry, "oneIn", least=1),
    )


def _number(entry: Any, key: str, least: int = 0) -> int:
    value = entry[key]
    if type(value) is not int or not least <= value < 1 << 63:
        raise ValueError(f"{key} in its header is out of range")
    return value
