"""Decodes the profiles that fleetprof writes, and refuses anything that it can't vouch for."""

import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from fleetprof.errors import BadInputError
from fleetprof.profiles import pprof_pb2, timeline
from fleetprof.profiles.header import PREFIX, Header, parse_header
from fleetprof.profiles.kinds import ProfileType
from fleetprof.profiles.labels import VALUE, Labels
from fleetprof.profiles.model import Frame, FrameKind, Profile, Stack

MAX_BYTES = 128 << 20
MAX_RATIO = 200
_RATIO_FROM_BYTES = 8 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_REWRITTEN = "Another tool may have merged or filtered it; use the original files."

FrameOf = Callable[[tuple[Any, ...]], Frame]
"""Makes a frame from its fields. A reader of many files can share frames among them."""


def decode(
    stream: BinaryIO, source: str, timestamps: bool = True, frame_of: FrameOf = Frame._make
) -> Profile:
    """`source` names the stream in errors. Timestamps take about 140 bytes of memory each."""
    try:
        message = pprof_pb2.Profile.FromString(content_of(stream, source))
    except DecodeError:
        raise BadInputError(f"{source} is not a profile: it holds no pprof data.") from None
    return from_message(message, source, timestamps, frame_of)


def from_message(
    message: pprof_pb2.Profile, source: str, timestamps: bool, frame_of: FrameOf = Frame._make
) -> Profile:
    try:
        header = _header(message, source)
        if not timestamps:
            message.ClearField("timelines")
        _add_samples(message, header, frame_of)
    except LookupError:
        raise BadInputError(f"{source} is damaged: it refers to entries that it lacks.") from None
    except ValueError as error:
        raise BadInputError(f"{source} is damaged: {error}.") from None
    type = header.profile.kind.type
    unit = type.events if type.is_periodic else type.values[0].unit
    for interval, total in zip(header.profile.intervals, header.totals, strict=True):
        if interval.counts.total() != total:
            raise BadInputError(
                f"{source} holds {interval.counts.total():,} {unit} for an interval whose ledger "
                f"records {total:,}. {_REWRITTEN}"
            )
    return header.profile


def content_of(stream: BinaryIO, source: str, may_be_plain: bool = False) -> bytes:
    """Decompressed, if it is gzipped."""
    chunk = stream.read(1 << 12)
    if not chunk:
        raise BadInputError(f"{source} is empty.")
    if not chunk.startswith(_GZIP_MAGIC):
        if not may_be_plain:
            raise BadInputError(
                f"{source} is not a profile: expected gzipped pprof, such as the NAME.oncpu.pb.gz "
                "that `fleetprof record` writes."
            )
        chunk += stream.read(MAX_BYTES)
        if len(chunk) > MAX_BYTES:
            raise BadInputError(f"{source} is larger than the limit of {MAX_BYTES >> 20} MB.")
        return chunk
    inflater = zlib.decompressobj(16 + zlib.MAX_WBITS)
    content = bytearray()
    consumed = 0
    while not inflater.eof:
        if not chunk:
            raise BadInputError(f"{source} is cut off. Copy or record it again.")
        consumed += len(chunk)
        try:
            # Deflate expands at most 1,032-fold, so a chunk gives at most 4 MB.
            content += inflater.decompress(chunk)
        except zlib.error:
            raise BadInputError(f"{source} is damaged: its compressed data is corrupt.") from None
        if max(len(content), consumed) > MAX_BYTES:
            raise BadInputError(f"{source} expands to more than the limit of {MAX_BYTES >> 20} MB.")
        if len(content) > max(_RATIO_FROM_BYTES, consumed * MAX_RATIO):
            raise BadInputError(
                f"{source} is not a profile: it expands more than the limit of {MAX_RATIO}-fold."
            )
        chunk = stream.read(1 << 12)
    if chunk or inflater.unused_data:
        raise BadInputError(
            f"{source} has data after its end. Profiles can't be concatenated: name each file."
        )
    return bytes(content)


def _header(message: pprof_pb2.Profile, source: str) -> Header:
    comments = (message.strings[index] for index in set(message.comments))
    headers = [comment for comment in comments if comment.startswith(PREFIX.encode())]
    if not headers:
        raise BadInputError(
            f"{source} was not written by fleetprof: it has no ledger, so there is no telling what "
            "it lost. `fleetprof report` reads it, and says so."
        )
    if len(headers) > 1:
        raise BadInputError(f"{source} has {len(headers)} ledgers. {_REWRITTEN}")
    return parse_header(headers[0].decode("utf-8", "replace"), source)


def _add_samples(message: pprof_pb2.Profile, header: Header, frame_of: FrameOf) -> None:
    """Uses the message up."""
    # Dictionaries, since a list would accept a negative index.
    strings = dict(enumerate(raw.decode("utf-8", "backslashreplace") for raw in message.strings))
    intervals = dict(enumerate(header.profile.intervals, 1))
    frame_at = _frames(message, strings, header.kinds, frame_of).__getitem__
    timed: dict[int, list[tuple[Stack, int]]] = {each.interval: [] for each in message.timelines}
    if len(timed) < len(message.timelines):
        raise ValueError("an interval has two sets of timestamps")
    owners: dict[bytes, tuple[Stack, int, int]] = {}
    kind = header.profile.kind
    for sample in message.samples:
        values, frames = sample.values[:], tuple(map(frame_at, sample.location_ids[:]))
        # Labels are slow to read, and few samples have a set of their own.
        sample.ClearField("values")
        sample.ClearField("location_ids")
        if (key := sample.SerializeToString()) not in owners:
            owners[key] = _owner(sample, strings, kind.type)
        owner, number, column = owners[key]
        if (count := values[column]) < 0:
            raise ValueError("it has a negative count")
        stack = owner.with_frames(frames)
        counts = intervals[number].counts
        if count:
            counts[stack] = counts.get(stack, 0) + count
            if number in timed:
                timed[number].append((stack, count))
    for each in message.timelines:
        intervals[each.interval].timeline = timeline.unpack(
            each.columns, timed[each.interval], kind
        )


def _owner(
    sample: pprof_pb2.Sample, strings: dict[int, str], type: ProfileType
) -> tuple[Stack, int, int]:
    """Without frames. With the number of its interval, and the column that has its count."""
    labels = {
        strings[label.key]: strings[label.text] if label.text else label.number
        for label in sample.labels
    }
    number = int(labels.pop("interval"))
    labels.pop("node", None)  # The header has it.
    if type.leaf_label and not labels.get(type.leaf_label):
        raise ValueError(f"an {type.title} sample has no {type.leaf_label}")
    column = type.values.index(type.value_named(labels.get(VALUE)))
    return Stack((), Labels.parse(labels)), number, column


def _frames(
    message: pprof_pb2.Profile,
    strings: dict[int, str],
    kinds: dict[int, FrameKind],
    frame_of: FrameOf,
) -> dict[int, Frame]:
    functions = {
        each.id: (strings[each.name], strings[each.filename], each.size)
        for each in message.functions
    }
    mappings = {
        mapping.id: (
            kinds.get(mapping.id, FrameKind.NATIVE),
            strings[mapping.filename],
            strings[mapping.build_id],
        )
        for mapping in message.mappings
    }
    frames = {}
    for location in message.locations:
        line = location.lines[0]
        (name, file, size), number = functions[line.function_id], max(line.line, 0)
        kind, binary, build_id = mappings[location.mapping_id]
        fields = name, kind, binary, build_id, location.address, file, number, size
        frames[location.id] = frame_of(fields)
    return frames
