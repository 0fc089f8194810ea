"""Prints a run's figures and its worst stacks: `python -m tests.languages service java-21-zgc`."""

import os

import click

from tests.support import languages
from tools import bytecode
from tools.shops.builds import Build
from tools.shops.quality import where, worst
from tools.shops.shape import Shape

_RUNS = {
    "running": languages.record_running_carts,
    "new": languages.sample_new_cart,
    "service": languages.sample_service,
}


@click.command()
@click.argument("which", type=click.Choice(list(_RUNS)))
@click.argument("builds", nargs=-1, required=True)
@click.option("--top", default=0, help="Also print so many of the commonest stacks.")
def command(which, builds, top):
    """A build is LANGUAGE[-VERSION[-MODE]], as in tools/shops/builds.py."""
    os.environ.update(bytecode.environment())
    for build in (Build(*each.split("-")) for each in builds):
        run = _RUNS[which](build)
        click.echo(run)
        if which != "service":
            shape = Shape(build, is_edited=which == "new")
            served = where(run.counts, shape.is_served)
            click.echo(f"shares: { {way: f'{n:.1%}' for way, n in shape.shares(served).items()} }")
            click.echo(f"wrong callers: {worst(served, shape.has_wrong_callers)}")
            click.echo(f"wrong files or lines: {worst(served, shape.has_wrong_places)}")
        if which == "running":
            click.echo(f"off-CPU, in ns: {worst(run.blocks, shape.path, 3)}")
            click.echo(f"already asleep, in ns: {worst(run.asleep, shape.path, 3)}")
        if top:
            click.echo(f"commonest: {worst(run.counts, bool, top)}")


command()
