"""Writes a report to the file that was named, or for "-" to stdout."""

import contextlib
import os
import sys

from fleetprof.base.private_files import write_privately
from fleetprof.errors import BadInputError


def write_out(content: bytes, output: str) -> None:
    """A file is replaced whole, and is its owner's alone: it shows as much as the profile does."""
    if output == "-":
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
        return
    try:
        if _is_replaceable(output):
            write_privately(os.path.realpath(output), content)
            return
        with open(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            if os.path.isfile(output):
                with contextlib.suppress(PermissionError):
                    os.fchmod(file.fileno(), 0o600)
            file.write(content)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BadInputError(f"Cannot write {output}: {error.strerror}.") from None


def _is_replaceable(output: str) -> bool:
    """Not so a pipe, a device, an open descriptor, or a file in a folder that is another's."""
    path = os.path.realpath(output)
    return (
        not os.path.abspath(output).startswith(("/dev/std", "/dev/fd/", "/proc/"))
        and (os.path.isfile(path) or not os.path.exists(path))
        and not os.path.ismount(path)
        and os.access(os.path.dirname(path), os.W_OK)
    )


def check_writable(output: str) -> None:
    if output == "-":
        return
    path = os.path.realpath(output)
    folder = os.path.dirname(path)
    if os.path.isdir(path) or output.endswith(os.sep):
        raise BadInputError(f"Cannot write {output}: it is a folder. Name a file in it.")
    if not os.path.isdir(folder):
        raise BadInputError(f"Cannot write {output}: its folder does not exist.")
    if not (os.access(output, os.W_OK) or os.access(folder, os.W_OK)):
        raise BadInputError(f"Cannot write {output}: permission denied.")
