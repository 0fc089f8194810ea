"""What the development tools need of this machine: its programs, privileges and a cache."""

import contextlib
import fcntl
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from fleetprof.errors import FleetprofError

CHECKOUT = Path(__file__).resolve().parent.parent

CAP_NET_ADMIN = 12
CAP_SYS_ADMIN = 21


def has_capability(number: int) -> bool:
    """Root in a container often lacks what root on a host has, so ask for the capability."""
    with contextlib.suppress(FileNotFoundError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("CapEff:"):
                return bool(int(line.split()[1], 16) >> number & 1)
    return False


def cgroup2_mount() -> Path | None:
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, mount_point, kind, *_ = line.split()
        if kind == "cgroup2":
            return Path(mount_point)
    return None


def find_program(name: str) -> str | None:
    """Look on PATH, then in the sbin folders that a user's PATH leaves out."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


def run(
    argv: Sequence[str | Path],
    *,
    input: str | None = None,
    cwd: Path | None = None,
    timeout_s: float = 120,
    check: bool = True,
) -> subprocess.CompletedProcess[str]:
    """Run a program to its end. A failure becomes one error that carries what it printed."""
    words = [str(word) for word in argv]
    try:
        result = subprocess.run(
            [find_program(words[0]) or words[0], *words[1:]],
            input=input or "",
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=timeout_s,
            check=False,
        )
    except FileNotFoundError:
        raise FleetprofError(f"{words[0]} is not installed; run `make setup`") from None
    except subprocess.TimeoutExpired:
        raise FleetprofError(f"`{shlex.join(words)}` took over {timeout_s:g} s") from None
    if check and result.returncode:
        output = (result.stderr or result.stdout).strip()
        raise FleetprofError(f"`{shlex.join(words)}` failed: {output}")
    return result


def cache_folder() -> Path:
    """Downloads live outside the checkout, so that every clone shares them."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fleetprof"


def is_cached(name: str) -> bool:
    return (cache_folder() / name / ".complete").exists()


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """The cache entry `name`, which `fill` makes once, under a lock.

    An entry is filled in place, since a conda environment can't be moved, and counts only once
    it is marked complete. `fill` gets a path that doesn't exist yet.
    """
    entry = cache_folder() / name
    if is_cached(name):  # With no lock, since the QEMU guest can't write here.
        return entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    with (entry.parent / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_cached(name):
            shutil.rmtree(entry, ignore_errors=True)
            try:
                fill(entry)
            except BaseException:
                shutil.rmtree(entry, ignore_errors=True)
                raise
            (entry / ".complete").touch()
    return entry


class Source(NamedTuple):
    name: str
    entry: str
    fill: Callable[[Path], None]


def cached_from(sources: Sequence[Source], failure: str) -> Path:
    """The entry of a source that is cached already, or else of the first that works."""
    reasons = []
    for source in sorted(sources, key=lambda source: not is_cached(source.entry)):
        try:
            return cached(source.entry, source.fill)
        except FleetprofError as error:
            reasons.append(f"  from {source.name}: {error}")
    raise FleetprofError("\n".join([failure, *reasons]))
