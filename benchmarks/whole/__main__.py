"""Runs chosen rows of the benchmark, here or on another kernel."""

import contextlib
import sys

import click

from benchmarks import whole
from benchmarks.bench import print_table
from benchmarks.whole.captures import IS_EMULATED
from tools import bytecode
from tools.entry import run_tool
from tools.idle_timer import idle_timer
from tools.kernels.guest import run_in_guest
from tools.kernels.interpreter import compile_sources, guest_python
from tools.kernels.package import stock_kernels

_EMULATED_ROWS = ("c", "brief-c", "pipelines", "exec", "fiber", "moved", "beside")
_GUEST_DEADLINE_S = 2 * 3600


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(whole.ROWS))
@click.option("--faults", is_flag=True, help="Print the commonest stacks that are not whole.")
@click.option(
    "--kernel", "series", metavar="SERIES", help="Run under QEMU on Debian's, such as 6.1."
)
def command(rows: tuple[str, ...], faults: bool, series: str | None) -> None:
    """Measure these ROWS, or all of them. Exits with 3 if a target is missed."""
    if series:
        (kernel,) = stock_kernels([series])
        argv = [str(guest_python()), "-m", "benchmarks.whole", *(rows or _EMULATED_ROWS)]
        argv += ["--faults"] * faults
        compile_sources()
        bytecode.compile_all()
        click.echo(f"Booting {kernel.release}")
        environment = bytecode.environment()
        sys.exit(run_in_guest(kernel, argv, deadline_s=_GUEST_DEADLINE_S, environment=environment))
    # While a thread has a perf event, Linux does not rewrite its scheduler, which can crash QEMU.
    with idle_timer(1, cpu=None) if IS_EMULATED else contextlib.nullcontext():
        sys.exit(3 if print_table("whole", whole.run(rows or whole.ROWS, faults)) else 0)


if __name__ == "__main__":
    run_tool(command)
