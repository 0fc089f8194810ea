"""`make test-kernels`: the BPF tests, in a guest on each kernel. Other arguments go to pytest."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from fleetprof.errors import FleetprofError
from fleetprof_agent.worker.disk import entry_prefix
from tools import bytecode, host
from tools.entry import run_tool
from tools.kernels import prebuilt
from tools.kernels.guest import run_in_guest
from tools.kernels.interpreter import compile_sources, guest_python
from tools.kernels.package import DEFAULT, Kernel, stock_kernels

_QUICK_PATHS = "tests/kernels"
_QUICK_DEADLINE_S, _FULL_DEADLINE_S = 900, 4 * 3600
_MAX_TEST_S = 1800
_PYTEST = ("-m", "pytest", "-p", "no:cacheprovider", "-p", "pytest_timeout")
_PLUGIN = ("-p", "tests.support.guest")
_ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "FLEETPROF_GUEST": "1"}


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--kernel",
    "series",
    multiple=True,
    metavar="SERIES",
    help="Such as 6.12, or `default`. Without it, each one that the distribution offers.",
)
@click.option("--quick", is_flag=True, help="What CI runs: tests/kernels, on the default kernel.")
@click.option(
    "--deadline",
    "deadline_s",
    type=click.IntRange(min=1),
    help=f"Seconds until a guest is taken to have hung: {_FULL_DEADLINE_S}, "
    f"or {_QUICK_DEADLINE_S} with --quick.",
)
@click.argument("pytest_args", nargs=-1, type=click.UNPROCESSED)
def command(
    series: tuple[str, ...], quick: bool, deadline_s: int | None, pytest_args: tuple[str, ...]
) -> None:
    """Run the BPF tests, or those of them that PYTEST_ARGS name, on Debian's stock kernels."""
    kernels = stock_kernels(series or ([DEFAULT] if quick else []))
    deadline_s = deadline_s or (_QUICK_DEADLINE_S if quick else _FULL_DEADLINE_S)
    python = guest_python()
    files, left_out = _collect(python, _QUICK_PATHS if quick else "tests", pytest_args)
    print(left_out, flush=True)
    environment = _ENVIRONMENT | _prepare(python, quick) | {"CI": os.environ.get("CI", "")}
    pytest = [
        *(str(python), *_PYTEST, *_PLUGIN, "--verbose", "-o", f"testpaths={files}"),
        *("-o", f"timeout={min(deadline_s // 2, _MAX_TEST_S)}"),
        f"--color={'yes' if sys.stdout.isatty() else 'no'}",
        *pytest_args,
    ]
    outcomes = [_run(kernel, pytest, deadline_s, environment) for kernel in kernels]
    print("\n".join(line for _, line in outcomes))
    sys.exit(max(status for status, _ in outcomes))


def _run(
    kernel: Kernel, pytest: list[str], deadline_s: int, environment: dict[str, str]
) -> tuple[int, str]:
    """A kernel that panics is no reason to leave the next one untried."""
    print(f"Booting {kernel.release}", flush=True)
    started_s = time.monotonic()
    try:
        status = run_in_guest(kernel, pytest, deadline_s=deadline_s, environment=environment)
        outcome = "failed" if status else "passed"
    except FleetprofError as error:
        status, outcome = 1, str(error)
    return status, f"{kernel.release}, {time.monotonic() - started_s:.0f} s: {outcome}"


def _collect(python: Path, paths: str, pytest_args: tuple[str, ...]) -> tuple[str, str]:
    """The files that hold tests for the guest, and what is left out. No test runs here."""
    with tempfile.NamedTemporaryFile("r") as listing:
        argv = [str(python), *_PYTEST, *_PLUGIN, "-qq", "--collect-only"]
        argv += ["-o", f"testpaths={paths}", f"--list-files-to={listing.name}", *pytest_args]
        result = subprocess.run(
            argv,
            cwd=host.CHECKOUT,
            env=os.environ | _ENVIRONMENT | {"PYTHONDONTWRITEBYTECODE": ""},
            capture_output=True,
            text=True,
            check=False,
        )
        files, _, left_out = listing.read().partition("\n")
    if result.returncode or not files:
        said = (result.stdout + result.stderr).strip()
        raise FleetprofError(f"pytest found nothing for the guest to run.\n{left_out}\n{said}")
    return files, left_out


def _prepare(python: Path, quick: bool) -> dict[str, str]:
    """Does here what would take the guest thirty times as long, and gives it the way there."""
    compile_sources()
    bytecode.compile_all()
    # Named for the agent's source, since that decides what a table holds.
    folder = host.cache_folder() / "prebuilt" / entry_prefix("prebuilt", 1)
    folder.mkdir(parents=True, exist_ok=True)
    prebuild = ["env", f"{prebuilt.VARIABLE}={folder}", str(python), "-m", "tests.support.prebuild"]
    host.run([*prebuild, "quick" if quick else "full"], cwd=host.CHECKOUT, timeout_s=600)
    return bytecode.environment() | {prebuilt.VARIABLE: f"/var/tmp:{folder}"}


if __name__ == "__main__":
    run_tool(command)
