"""`make test-kernels`: pytest on tests/kernels, in the guest. Arguments go to pytest."""

import os
import sys
import sysconfig

import click

from tools import bytecode, host
from tools.entry import run_tool
from tools.kernels.guest import run_in_guest
from tools.kernels.package import stock_kernel

_SOURCES = ("common", "operator", "node_agent", "cli", "tools", "tests")


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--deadline",
    "deadline_s",
    type=click.IntRange(min=1),
    default=900,
    show_default=True,
    help="Seconds until the guest is taken to have hung.",
)
@click.argument("pytest_args", nargs=-1, type=click.UNPROCESSED)
def command(deadline_s: int, pytest_args: tuple[str, ...]) -> None:
    """Run tests/kernels, or the tests that PYTEST_ARGS name, on Debian's stock kernel."""
    kernel = stock_kernel()
    # The guest can't save what it compiles, Python or BPF, and is many times slower than the host.
    folders = [*_SOURCES, sysconfig.get_path("purelib")]
    compile_all = [sys.executable, "-m", "compileall", "-qq", *folders]
    host.run(compile_all, cwd=host.CHECKOUT, check=False, timeout_s=600)
    bytecode.compile_all()

    pytest = [
        *(sys.executable, "-m", "pytest", "--verbose", "-o", "testpaths=tests/kernels"),
        *("-p", "no:cacheprovider", "-p", "pytest_timeout", "-o", f"timeout={deadline_s // 2}"),
        f"--color={'yes' if sys.stdout.isatty() else 'no'}",
        *pytest_args,
    ]
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CI": os.environ.get("CI", "")}
    environment |= bytecode.environment()
    sys.exit(run_in_guest(kernel, pytest, deadline_s=deadline_s, environment=environment))


if __name__ == "__main__":
    run_tool(command)
