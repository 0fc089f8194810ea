"""Runs the fleet's benchmark at chosen sizes."""

import sys

import click

from benchmarks import fleet
from benchmarks.bench import print_table
from tools.entry import run_tool


@click.command()
@click.argument("sizes", nargs=-1, type=click.IntRange(2, 10_000))
@click.option(
    "--steady",
    type=click.FloatRange(min=1),
    default=fleet.STEADY_S,
    help="Seconds for which the steady fleet is watched. With 300 or more, heartbeats are counted.",
)
def command(sizes: tuple[int, ...], steady: float) -> None:
    """Simulate fleets of these SIZES. Exits with 3 if a target is missed."""
    sys.exit(3 if print_table("fleet", fleet.run(sizes or fleet.SIZES, steady)) else 0)


if __name__ == "__main__":
    run_tool(command)
