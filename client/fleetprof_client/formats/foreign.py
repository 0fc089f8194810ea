"""Reads what other tools write: any pprof, and folded stacks. Neither says what was lost."""

import json
import os
from typing import BinaryIO

from google.protobuf.message import DecodeError

from fleetprof.errors import BadInputError
from fleetprof.profiles import pprof_pb2
from fleetprof.profiles.header import PREFIX
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import SAMPLES, Frame, FrameKind, Interval, Profile, Stack, unnamed
from fleetprof.profiles.packed.reader import decode_packed
from fleetprof.profiles.packed.sections import MAGIC
from fleetprof.profiles.pprof_reader import content_of, from_message
from fleetprof_client.formats.folded_reader import from_folded

MAX_FRAMES = 50_000_000

_LANGUAGES = {
    ending: FrameKind(language)
    for language, endings in {
        "python": (".py",),
        "java": (".java", ".kt", ".scala"),
        "javascript": (".js", ".cjs", ".mjs", ".ts"),
        "ruby": (".rb",),
        "php": (".php",),
    }.items()
    for ending in endings
}
_NS_PER_UNIT = {"nanoseconds": 1, "microseconds": 10**3, "milliseconds": 10**6, "seconds": 10**9}


def decode_any(stream: BinaryIO, source: str, timestamps: bool = True) -> Profile:
    """Ours or another tool's, gzipped or not. `source` names the stream in errors."""
    content = content_of(stream, source, may_be_plain=True)
    if content.startswith(MAGIC):
        return decode_packed(content, source, timestamps)
    try:
        message = pprof_pb2.Profile.FromString(content)
    except DecodeError:
        message = None
    if message is None or not message.sample_types or message.strings[:1] != [b""]:
        encoding = json.detect_encoding(content)
        return from_folded(content.decode(encoding, "backslashreplace"), source)
    if any(text.startswith(PREFIX.encode()) for text in message.strings):
        return from_message(message, source, timestamps)
    try:
        return _from_pprof(message, source)
    except LookupError:
        raise BadInputError(f"{source} is damaged: it refers to entries that it lacks.") from None


def _from_pprof(message: pprof_pb2.Profile, source: str) -> Profile:
    strings = dict(enumerate(raw.decode("utf-8", "backslashreplace") for raw in message.strings))
    kinds = [(strings[each.type], strings[each.unit]) for each in message.sample_types]
    by_type = {each.type: index for index, each in enumerate(message.sample_types)}
    column = by_type.get(message.default_sample_type or -1, len(kinds) - 1)
    unit, frequency_hz = " ".join(kinds[column]).removesuffix(" count"), 0
    if kinds[column][0] in ("cpu", SAMPLES) and (SAMPLES, "count") in kinds:
        column, unit = kinds.index((SAMPLES, "count")), SAMPLES
        period_ns = message.period * _NS_PER_UNIT.get(strings[message.period_type.unit], 0)
        frequency_hz = round(1e9 / period_ns) if period_ns > 0 else 0

    frames_at, frames_left = _locations(message, strings), MAX_FRAMES
    interval = Interval(
        max(message.start_ns, 0), max(message.duration_ns, 0), frequency_hz, Ledger()
    )
    for sample in message.samples:
        if (count := sample.values[column]) < 0:
            raise BadInputError(
                f"{source} has negative values, as a difference of two profiles has. "
                "Give the two to --diff instead."
            )
        parts = [frames_at[location] for location in sample.location_ids]
        # A location can stand for any number of inlined frames.
        if (frames_left := frames_left - sum(map(len, parts))) < 0:
            raise BadInputError(f"{source} has more than the limit of {MAX_FRAMES:,} frames.")
        if count:
            frames = tuple(frame for part in parts for frame in part)
            interval.counts[Stack(frames)] += count
    interval.ledger = Ledger(interval.counts.total(), 0, interval.counts.total())
    return Profile(source.rpartition("/")[2], "", [interval], has_ledger=False, unit=unit)


def _locations(message: pprof_pb2.Profile, strings: dict[int, str]) -> dict[int, list[Frame]]:
    functions = {each.id: each for each in message.functions}
    mappings = {0: pprof_pb2.Mapping(), **{each.id: each for each in message.mappings}}
    frames_at = {}
    for location in message.locations:
        mapping = mappings[location.mapping_id]
        binary = strings[mapping.filename]
        offset = max(location.address - mapping.memory_start + mapping.file_offset, 0)
        kind = FrameKind.KERNEL if binary.startswith("[kernel") else FrameKind.NATIVE
        frame = Frame(unnamed(binary, offset), kind, binary, strings[mapping.build_id], offset)
        frames_at[location.id] = [
            frame._replace(
                name=strings[function.name] or strings[function.system_name] or frame.name,
                kind=_LANGUAGES.get(os.path.splitext(strings[function.filename])[1], kind),
                file=strings[function.filename],
                line=max(line.line, 0),
            )
            for line in location.lines
            for function in [functions[line.function_id]]
        ] or [frame]
    return frames_at
