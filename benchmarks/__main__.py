"""`make bench`. Run it on an otherwise idle machine. docs/performance.md gives the methods."""

import importlib
import os
import platform
import sys

import click

from benchmarks.bench import print_table
from tools.entry import run_tool

_BENCHMARKS = (
    "agent",
    "node",
    "peers",
    "cluster",
    "pods",
    "tax",
    "budgets",
    "symbols",
    "preparation",
    "unwind",
    "whole",
    "python",
    "runtimes",
    "depth",
    "offcpu",
    "flamegraph",
    "store",
    "export",
    "plan",
    "channel",
    "fleet",
    "gateway",
)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(_BENCHMARKS))
def command(names: tuple[str, ...]) -> None:
    """Run the named benchmarks, or all of them. Exits with 3 if a target is missed."""
    click.echo(f"Linux {platform.release()}, {platform.machine()}, {os.cpu_count()} CPUs")
    missed = 0
    for name in names or _BENCHMARKS:
        missed += print_table(name, importlib.import_module(f"benchmarks.{name}").run())
    sys.exit(3 if missed else 0)


if __name__ == "__main__":
    run_tool(command)
