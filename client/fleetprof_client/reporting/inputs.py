"""Finds and reads the profiles that a report is given: files, folders at any depth, or stdin."""

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from fleetprof.api.protocol import GapReason
from fleetprof.errors import BadInputError
from fleetprof.profiles import merge
from fleetprof.profiles.coverage import Coverage, Missing
from fleetprof.profiles.header import NewerVersionError
from fleetprof.profiles.labels import EXPORT
from fleetprof.profiles.model import LateNames, Profile, Stack
from fleetprof.profiles.packed import SUFFIX as PACKED
from fleetprof.profiles.packed.reader import MAX_STACKS_BYTES, PackedFile
from fleetprof.profiles.pprof import SUFFIX, read_profile
from fleetprof.profiles.pprof_reader import MAX_BYTES
from fleetprof.profiles.renaming import named_once, with_late_names
from fleetprof_client.formats.foreign import decode_any
from fleetprof_client.progress import Warn
from fleetprof_client.reporting.store_folders import each_sample_once


def read_all(files: Iterable[str], output: str, timestamps: bool, warn: Warn) -> Iterator[Profile]:
    """One at a time, so that memory follows the distinct stacks and not the number of files."""
    names, seen = list(dict.fromkeys(files)), set()
    late_names = _late_names_in(names)
    output_path = None if output == "-" else os.path.realpath(output)

    def read_once(path: str, max_bytes: int = MAX_STACKS_BYTES) -> Iterator[Profile]:
        real_path = os.path.realpath(path)
        if real_path == output_path:
            raise BadInputError(f"-o would overwrite the profile {path}. Name another file.")
        if real_path not in seen:
            seen.add(real_path)
            yield renamed(read_profile(path, timestamps, decode_any, max_bytes))

    def renamed(profile: Profile) -> Profile:
        for interval in profile.intervals:
            for key, frame in interval.late_names.items():
                late_names.setdefault(key, frame)
        return profile.rewritten(with_late_names(late_names)) if late_names else profile

    for name in names:
        if name == "-":
            yield renamed(decode_any(sys.stdin.buffer, "stdin", timestamps))
        elif os.path.isdir(name):
            yield from _read_folder(name, read_once, warn)
        else:
            yield from read_once(name)


def _late_names_in(names: Iterable[str]) -> LateNames:
    """They are in later files than their frames. A file's faults are told when it is read."""
    late_names, paths = LateNames(), list[str]()
    for name in names:
        with contextlib.suppress(BadInputError):
            paths += _profiles_under(name) if os.path.isdir(name) else [name]
    for path in paths:
        with contextlib.suppress(OSError, BadInputError):
            if path.endswith(PACKED) and os.path.isfile(path):
                with open(path, "rb") as file:
                    outline = PackedFile(file.read(MAX_BYTES), path).outline
                for interval in outline.intervals:
                    late_names.update(interval.late_names)
    return late_names


def _read_folder(
    folder: str, read: Callable[[str, int], Iterator[Profile]], warn: Warn
) -> Iterator[Profile]:
    """What it lacks comes last, as a profile with no intervals."""
    sizes, missing, newer = _profiles_under(folder), list[Missing](), list[NewerVersionError]()
    all_bytes, outline = max(sum(sizes.values()), 1), None
    for path in each_sample_once(list(sizes), warn, missing.append):
        try:
            for profile in read(path, MAX_STACKS_BYTES * sizes.get(path, all_bytes) // all_bytes):
                outline = replace(profile, intervals=[], kind_if_empty=profile.kind)
                yield profile
        except NewerVersionError as error:
            newer.append(error)
        except BadInputError:
            if os.path.lexists(path):  # A running agent deletes its oldest profiles.
                raise
    if newer and outline is None:
        raise newer[0]
    if newer:
        message = f"{len(newer):,} of the files in {folder} need a newer fleetprof"
        missing.append(Missing("", GapReason.NEWER_FORMAT, message))
    if missing and outline:
        yield replace(outline, coverage=Coverage(missing=tuple(missing)))


def as_one(profiles: Iterable[Profile]) -> Profile:
    """For a single file, which has one policy, one node and one kind."""
    whole = None
    for profile in profiles:
        if not profile.has_ledger:
            raise BadInputError(
                f"--format pprof needs fleetprof's own files, not {profile.policy}."
            )
        whole = whole or replace(profile, intervals=[], kind_if_empty=profile.kind)
        if (profile.policy, profile.node, profile.kind) != (whole.policy, whole.node, whole.kind):
            raise BadInputError("--format pprof takes the files of one policy, node and kind.")
        whole.exact_offsets &= profile.exact_offsets
        whole.coverage += profile.coverage
        for interval in profile.intervals:
            unmarked = interval.relabelled(lambda labels: labels.without(EXPORT))
            merge.append(whole.intervals, unmarked)
    if whole is None:
        raise BadInputError("There is no profile to write.")
    return replace(whole, intervals=named_once(whole.intervals))


def _profiles_under(folder: str) -> dict[str, int]:
    """With their sizes."""

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.")

    candidates = (
        Path(parent, name)
        for parent, _, names in os.walk(folder, onerror=refuse)
        for name in names
        if name.endswith((SUFFIX, PACKED))
    )
    sizes = {}
    for path in sorted(candidates, key=str):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((facts := path.stat()).st_mode):
                sizes[str(path)] = facts.st_size
    if not sizes:
        raise BadInputError(f"There is no profile (*{SUFFIX} or *{PACKED}) under {folder}.")
    return sizes


def with_lines(stack: Stack) -> Stack:
    """Each line of a function becomes a function of its own."""
    return stack.with_frames(
        tuple(
            frame._replace(name=f"{frame.name} ({frame.file.rpartition('/')[2]}:{frame.line})")
            if frame.line
            else frame
            for frame in stack.frames
        )
    )
