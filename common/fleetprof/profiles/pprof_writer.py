"""Encodes a profile as pprof.

The sample types are the kind's values, and then its period, at the rate of the sample's own
interval. Beside its own labels a sample has `node`, and `interval`: a position in the header's
list, from 1. A location's address is its offset in the binary's file.

Samples, locations and functions are many, so they are joined from cached parts of protobuf's wire
format: building a message for each is slower. A field on the wire is a tag byte (its
number in pprof.proto times 8, plus 2 if a length follows) and then its value.
"""

import functools
import itertools
import zlib
from collections import defaultdict
from collections.abc import Hashable
from operator import itemgetter
from typing import TypeVar

from fleetprof.base.memo import Memo
from fleetprof.profiles import pprof_pb2, timeline
from fleetprof.profiles.coverage import describe_missing
from fleetprof.profiles.header import Header, format_header
from fleetprof.profiles.labels import Labels
from fleetprof.profiles.model import Frame, FrameKind, Interval, Profile

_Key = TypeVar("_Key", bound=Hashable)
_GZIP = 16 + zlib.MAX_WBITS

_SAMPLE = b"\x12%b\x0a%b%b%b"  # length, length of the path, path, values and labels
_VALUES = b"\x12%c%b%b"  # length, values, labels
_LOCATION = b"\x22%c\x08%b\x10%b\x18%b\x22%c\x08%b%b"  # length, id, mapping, address, line
# No system name: pprof takes a name that equals it for C++, and strips `<...>` and `(...)` from it.
_FUNCTION = b"\x2a%c\x08%b\x10%b%b"  # length, id, name, file and size
_SIZE = b"\x80\xe7\x0c%b"


class _WireIds(dict[_Key, bytes]):
    """Numbers keys from 1 as they are first asked for, as varints. A hit runs no Python code."""

    def __missing__(self, key: _Key) -> bytes:
        number = self[key] = _varint(len(self) + 1)
        return number


def encode(profile: Profile) -> bytes:
    """Gzipped pprof. Equal profiles with stacks in the same order give equal bytes."""
    message = pprof_pb2.Profile()
    strings = defaultdict[str, int](itertools.count().__next__)
    strings[""]
    type = profile.kind.type
    for value in filter(None, (*type.values, type.period)):
        message.sample_types.add(type=strings[value.name], unit=strings[value.unit])
    if len(type.values) > 1:
        message.default_sample_type = strings[type.values[0].name]
    message.period_type.CopyFrom(message.sample_types[-1])
    if intervals := profile.intervals:
        if titles := {interval.kind.type.title for interval in intervals} - {type.title}:
            both = " and ".join(sorted({type.title, *titles}, reverse=True))
            raise ValueError(f"a profile can't hold both {both} intervals")
        message.period = _cpu_ns(1, max(interval.frequency_hz for interval in intervals))
        message.start_ns = min(interval.start_ns for interval in intervals)
        end_ns = max(interval.start_ns + interval.duration_ns for interval in intervals)
        message.duration_ns = end_ns - message.start_ns

    wire: list[bytes] = []
    locations = _WireIds[Frame]()
    for number, interval in enumerate(intervals, 1):
        node = interval.parts[0].node if len(interval.parts) == 1 else profile.node
        wire += _samples(interval, number, node, locations, strings)
        if interval.timeline:
            message.timelines.add(interval=number, columns=timeline.pack(interval))
    mappings = _WireIds[tuple[FrameKind, str, str]]()
    wire += _locations(locations, mappings, strings)
    kinds: dict[int, FrameKind] = {}
    for mapping_id, (kind, binary, build_id) in enumerate(mappings, 1):
        # A whole file loaded at 0, so that an address is an offset into that file.
        message.mappings.add(
            id=mapping_id,
            memory_limit=(1 << 63) - 1,
            filename=strings[binary],
            build_id=strings[build_id],
            has_functions=True,
        )
        if kind != FrameKind.NATIVE:
            kinds[mapping_id] = kind

    message.comments.append(strings[format_header(Header(profile, kinds))])
    if (ledger := profile.ledger).dropped:
        # For readers that know nothing of the ledger: pprof prints this above every report.
        total = f"{ledger.recorded + ledger.dropped} {type.events}"
        message.comments.append(strings[f"LOSSY: {ledger.dropped} of {total} were dropped"])
    if missing := profile.coverage.missing:
        message.comments.append(strings[f"PARTIAL: {describe_missing(missing)}"])
    message.strings.extend([string.encode("utf-8", "backslashreplace") for string in strings])
    wire.append(message.SerializeToString())
    return zlib.compress(b"".join(wire), 1, _GZIP)


def _cpu_ns(samples: int, frequency_hz: int) -> int:
    return samples * 10**9 // frequency_hz if frequency_hz else 0


def _varint(number: int) -> bytes:
    if number < 1 << 7:
        return b"%c" % number
    if number < 1 << 14:
        return b"%c%c" % (number & 127 | 128, number >> 7)
    return b"%c%c%b" % (number & 127 | 128, number >> 7 & 127 | 128, _varint(number >> 14))


def _samples(
    interval: Interval, number: int, node: str, locations: _WireIds[Frame], strings: dict[str, int]
) -> list[bytes]:
    type, varints = interval.kind.type, Memo(_varint)

    @functools.cache
    def owner_of(labels: Labels) -> tuple[bytes, bytes, bytes]:
        """Its labels, and the zeros before and after the value that it counts."""
        sample = pprof_pb2.Sample()
        for key, value in (*labels.as_dict().items(), ("interval", number), ("node", node)):
            if isinstance(value, int):
                sample.labels.add(key=strings[key], number=value)
            elif value:
                sample.labels.add(key=strings[key], text=strings[value])
        column = type.values.index(interval.value_of(labels))
        return sample.SerializeToString(), bytes(column), bytes(len(type.values) - column - 1)

    @functools.cache
    def ending_of(labels: Labels, count: int) -> bytes:
        wire, before, after = owner_of(labels)
        values = before + varints[count] + after
        if type.period:
            values += varints[_cpu_ns(count, interval.frequency_hz)]
        return _VALUES % (len(values), values, wire)

    samples = []
    for (frames, labels), count in interval.counts.items():
        if len(frames) > 1:
            path = b"".join(itemgetter(*frames)(locations))
        else:
            path = locations[frames[0]] if frames else b""
        path_length, ending = varints[len(path)], ending_of(labels, count)
        length = varints[1 + len(path_length) + len(path) + len(ending)]
        samples.append(_SAMPLE % (length, path_length, path, ending))
    return samples


def _locations(
    locations: _WireIds[Frame],
    mappings: _WireIds[tuple[FrameKind, str, str]],
    strings: dict[str, int],
) -> list[bytes]:
    wire, functions = [], _WireIds[tuple[str, str, int]]()
    for frame, own in locations.items():
        name, kind, binary, build_id, offset, file, number, size = frame.untagged
        mapping, address = mappings[kind, binary, build_id], _varint(offset)
        function, line = functions[name, file, size], b"\x10" + _varint(number) if number else b""
        line_length = 1 + len(function) + len(line)
        length = 5 + len(own) + len(mapping) + len(address) + line_length
        wire.append(_LOCATION % (length, own, mapping, address, line_length, function, line))
    for (name, file, size), own in functions.items():
        text, source = _varint(strings[name]), b"\x20" + _varint(strings[file]) if file else b""
        rest = source + _SIZE % _varint(size) if size else source
        wire.append(_FUNCTION % (2 + len(own) + len(text) + len(rest), own, text, rest))
    return wire
