"""Profiles as files: standard gzipped pprof, with the ledger in a comment."""

import os
from collections.abc import Callable
from typing import BinaryIO

from fleetprof.base.private_files import write_privately
from fleetprof.errors import BadInputError
from fleetprof.profiles.model import Profile
from fleetprof.profiles.packed.reader import MAX_STACKS_BYTES, decode_packed
from fleetprof.profiles.packed.sections import MAGIC
from fleetprof.profiles.pprof_reader import MAX_BYTES, decode
from fleetprof.profiles.pprof_writer import encode

__all__ = ["SUFFIX", "decode", "encode", "read_profile", "write_profile"]

SUFFIX = ".pb.gz"


def write_profile(profile: Profile, path: str | os.PathLike[str]) -> None:
    write_privately(path, encode(profile))


def read_profile(
    path: str | os.PathLike[str],
    timestamps: bool = True,
    decode: Callable[[BinaryIO, str, bool], Profile] = decode,
    max_bytes: int = MAX_STACKS_BYTES,
) -> Profile:
    """Also one that an agent stored, which is resampled past `max_bytes` of memory.

    Raises BadInputError, naming the file and what is wrong with it.
    """
    try:
        with open(path, "rb") as file:
            if file.peek(len(MAGIC)).startswith(MAGIC):
                return decode_packed(file.read(MAX_BYTES), os.fspath(path), timestamps, max_bytes)
            return decode(file, os.fspath(path), timestamps)
    except PermissionError:
        raise BadInputError(
            f"Cannot read {os.fspath(path)}: permission denied. A profile is readable only by the "
            "user who recorded it; use sudo, or change its owner."
        ) from None
    except OSError as error:
        raise BadInputError(f"Cannot read {os.fspath(path)}: {error.strerror}.") from None
