"""Builds our image and the last release's ahead of the tests, where this machine can."""

import os

import click

from tools import host
from tools.entry import run_tool
from tools.images.containerfile import PROGRAMS, build_image
from tools.last_release import release_source


@click.command()
def command() -> None:
    if os.geteuid() == 0 and all(map(host.find_program, PROGRAMS)):
        build_image()
        build_image(release_source())


if __name__ == "__main__":
    run_tool(command)
