"""Whether a user stack reaches the place where its thread began."""

import re
from collections.abc import Sequence

from fleetprof.profiles.model import Frame

_ENTRY_FUNCTIONS = frozenset(
    {
        "main",
        "_start",
        "_start_c",
        "_dl_start",
        "__libc_start_main",
        "__libc_start_main_impl",
        "__libc_start_call_main",
        "libc_start_main_stage2",
        "start_thread",
        "clone",
        "clone3",
        "__clone",
        "__clone3",
        "runtime.goexit",
        "runtime.goexit.abi0",
        "runtime.mstart",
        "runtime.mstart.abi0",
        "runtime.rt0_go",
        "runtime.rt0_go.abi0",
    }
)
_UNNAMED_IN_LIBC = re.compile(r"(libc[.-]|ld-musl-).*\+0x[0-9a-f]+")


def ends_at_entry(frames: Sequence[Frame]) -> bool:
    """`frames` is leaf first. In a stripped libc, the function that calls `main` has no name."""
    if not frames:
        return False
    root = frames[-1].name
    if root in _ENTRY_FUNCTIONS:
        return True
    return len(frames) > 1 and frames[-2].name == "main" and bool(_UNNAMED_IN_LIBC.fullmatch(root))
