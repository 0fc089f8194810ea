"""Finds Helm 3 or 4, and fetches it when the machine has none.

`python -m tools.helm [MAJOR]` prints its path.
"""

import shutil
import sys
from pathlib import Path

import click

from tools import host, programs, releases
from tools.entry import run_tool

VERSIONS = {3: "3.19.0", 4: "4.2.0"}
OFFICIAL_SITE = "https://get.helm.sh"


def find_helm(major: int = 3, site: str = OFFICIAL_SITE) -> Path:
    """Try PATH, the cache, conda-forge, then the official release."""
    for name in ("helm", f"helm{major}"):
        if (found := shutil.which(name)) and _is_major(found, major):
            return Path(found).absolute()
    version = VERSIONS[major]
    platform = f"{sys.platform}-{releases.go_architecture()}"
    url = f"{site}/helm-v{version}-{platform}.tar.gz"
    release = programs.Release(url, f"{url}.sha256sum", f"{platform}/helm")
    return programs.fetch("helm", version, "kubernetes-helm", release)


def _is_major(helm: str, major: int) -> bool:
    return host.run([helm, "version", "--short"], check=False).stdout.startswith(f"v{major}.")


@click.command()
@click.argument("major", type=click.IntRange(min(VERSIONS), max(VERSIONS)), default=3)
def main(major: int) -> None:
    """Print the path of Helm 3 or 4."""
    click.echo(find_helm(major))


if __name__ == "__main__":
    run_tool(main)
