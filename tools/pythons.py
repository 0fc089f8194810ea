"""Real CPython builds with their headers, from conda-forge, for the tests of Python frames."""

from pathlib import Path

from tools import conda, host

SUPPORTED = ("3.10", "3.11", "3.12", "3.13", "3.14")


def find_python(version: str) -> Path:
    """The interpreter of `version`: 3.12, 3.12.4, or 3.13t for a free-threaded build."""
    folder = host.cached(f"python-{version}-conda", lambda folder: _install(version, folder))
    return (folder / "bin" / "python3").resolve()


def _install(version: str, folder: Path) -> None:
    number = version.removesuffix("t")
    conda.install([f"python={number}" if number == version else f"python={number}=*t"], folder)
