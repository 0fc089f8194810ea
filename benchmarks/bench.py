"""What the benchmarks share."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import click

from fleetprof.errors import FleetprofError
from tools import host


class Row(NamedTuple):
    what: str
    figure: str
    target: str = ""
    met: bool = True


def print_table(name: str, rows: Iterable[Row]) -> int:
    """Print each row as it comes, and return how many missed their target."""
    click.echo(f"\n| {name} | measured | target |\n|---|---|---|")
    missed = 0
    for row in rows:
        missed += not row.met
        click.echo(f"| {row.what} | {row.figure} | {row.target}{'' if row.met else ': MISSED'} |")
    return missed


def require_cgroup_mount() -> str:
    if mount := host.cgroup2_mount():
        return str(mount)
    raise FleetprofError("the benchmarks need cgroup v2 to be mounted")


def build_workload(source: Path, folder: Path, *more: str) -> Path:
    """`source` is relative to the checkout. `more` flags override the usual ones."""
    program = folder / source.stem
    flags = ("-O1", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls", "-pthread")
    host.run(["gcc", *flags, *more, "-o", program, host.CHECKOUT / source])
    return program


def process_cpu_ns(pid: int, children: bool = True) -> int:
    """As the kernel reports it: all of the process's threads, and the children it has reaped."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    children_ns = (int(fields[13]) + int(fields[14])) * 10**9 // os.sysconf("SC_CLK_TCK")
    process_clock = ~pid << 3 | 2  # What clock_getcpuclockid(3) gives.
    return time.clock_gettime_ns(process_clock) + children_ns * children


def family(pid: int) -> list[int]:
    """The process and all of its descendants."""
    children = []
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            children += [int(each) for each in (thread / "children").read_text().split()]
    return [pid, *(each for child in children for each in family(child))]


def resident_bytes(pid: int) -> int:
    """Of the process and its descendants. Pages that they share count for each."""
    pages = 0
    for each in family(pid):
        with contextlib.suppress(OSError):
            pages += int(Path(f"/proc/{each}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")
