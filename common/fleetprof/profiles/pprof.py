"""Profiles as files: standard gzipped pprof, with the ledger in a comment."""

import os
from collections.abc import Callable
from typing import BinaryIO

from fleetprof.errors import BadInputError
from fleetprof.private_files import write_privately
from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof_reader import decode
from fleetprof.profiles.pprof_writer import encode

__all__ = ["SUFFIX", "decode", "encode", "read_profile", "write_profile"]

SUFFIX = ".pb.gz"


def write_profile(profile: Profile, path: str | os.PathLike[str]) -> None:
    write_privately(path, encode(profile))


def read_profile(
    path: str | os.PathLike[str],
    timestamps: bool = True,
    decode: Callable[[BinaryIO, str, bool], Profile] = decode,
) -> Profile:
    """Raises BadInputError, naming the file and what is wrong with it."""
    try:
        with open(path, "rb") as file:
            return decode(file, os.fspath(path), timestamps)
    except PermissionError:
        raise BadInputError(
            f"Cannot read {os.fspath(path)}: permission denied. A profile is readable only by the "
            "user who recorded it; use sudo, or change its owner."
        ) from None
    except OSError as error:
        raise BadInputError(f"Cannot read {os.fspath(path)}: {error.strerror}.") from None
