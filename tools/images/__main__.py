"""Builds the image ahead of the tests that need it, where this machine can."""

import os

import click

from tools import host
from tools.entry import run_tool
from tools.images.product import PROGRAMS, build_image


@click.command()
def command() -> None:
    if os.geteuid() == 0 and all(map(host.find_program, PROGRAMS)):
        build_image()


if __name__ == "__main__":
    run_tool(command)
