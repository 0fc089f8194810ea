"""Writing a file as root, in a folder that others may be able to write to."""

import contextlib
import os
from pathlib import Path


def write_privately(path: str | os.PathLike[str], content: bytes, *, sync: bool = False) -> None:
    """Readers see the whole file or none of it, only its owner may, and no link is followed.

    With `sync`, its content is on the disk before it takes the name.
    """
    # Not derived from the final name, which may already be as long as a name can be.
    partial = Path(path).with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


def give_to_caller(*paths: str | os.PathLike[str]) -> None:
    """Under sudo, the user who asked for a file can then read it without."""
    uid, gid = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    if uid.isdecimal() and gid.isdecimal() and os.geteuid() == 0:
        for path in paths:
            with contextlib.suppress(OSError):
                os.chown(path, int(uid), int(gid), follow_symlinks=False)
