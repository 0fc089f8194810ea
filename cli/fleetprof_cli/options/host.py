"""What the commands that sample on this host have in common."""

import re
import sys

import click

from fleetprof.api.cgroup_path import normalise_cgroup_path
from fleetprof.api.units import parse_percent
from fleetprof.errors import BadInputError, FleetprofError

_UNITS = {"Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}
MIN_MAP_MEMORY = 16 << 20


def require_linux(command: str) -> None:
    """Call before importing the agent, which imports what only Linux has."""
    if sys.platform != "linux":
        raise FleetprofError(
            f"`fleetprof {command}` samples with BPF, which needs Linux; this is {sys.platform}. "
            "Run it on a Linux host or virtual machine. `validate` and `report` work anywhere."
        )


def _cgroup_root(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    try:
        return None if text is None else normalise_cgroup_path(text)
    except ValueError as error:
        raise BadInputError(f"--cgroup-root {error}") from None


def size_in_bytes(flag: str, text: str, least: int) -> int:
    match = re.fullmatch(r"([0-9]{1,9})(Ki|Mi|Gi)", text)
    if match is None:
        raise BadInputError(f"{flag} must be a size in Ki, Mi or Gi, such as 64Mi, not {text!r}")
    size = int(match[1]) * _UNITS[match[2]]
    if size < least:
        raise BadInputError(f"{flag} must be at least {least >> 20}Mi, not {text}")
    return size


def percentage(_context: click.Context, option: click.Parameter, text: str) -> float:
    try:
        share = parse_percent(text)
    except ValueError as error:
        raise BadInputError(f"{option.opts[0]}: {error}") from None
    if not 0 < share <= 1:
        raise BadInputError(f"{option.opts[0]} must be above 0% and at most 100%, not {text}")
    return share


max_node_tax_option = click.option(
    "--max-node-tax",
    metavar="PERCENT",
    default="5%",
    show_default=True,
    callback=percentage,
    help="The share of this host's CPU that all policies together may cost. Past it they are "
    "throttled, whatever their budget.action.",
)
cgroup_root_option = click.option(
    "--cgroup-root",
    metavar="PATH",
    callback=_cgroup_root,
    help="Sample nothing outside this cgroup. Default: the whole machine.",
)
max_map_memory_option = click.option(
    "--max-map-memory",
    "max_map_bytes",
    metavar="SIZE",
    default="64Mi",
    show_default=True,
    callback=lambda _context, _option, text: size_in_bytes(
        "--max-map-memory", text, MIN_MAP_MEMORY
    ),
    help="The ceiling on BPF maps, for all policies together.",
)
