"""A recording can't be made again, so a new one never replaces it."""

import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from fleetprof.base.short_names import short_name

_MAX_STEM = 225


def set_aside(stem: Path, endings: Iterable[str]) -> list[Path]:
    """Renames what is in the way to NAME.oldN, with one N for all. Returns the new paths.

    They then match no `*.pb.gz`, so a report of the folder holds the latest recording alone.
    """
    in_the_way = [ending for ending in endings if os.path.isfile(f"{stem}{ending}")]
    short = short_name(stem.name, _MAX_STEM)
    names = os.listdir(stem.parent) if in_the_way else []
    taken = {name.rpartition(".")[2] for name in names if name.startswith(f"{short}.")}
    last = next(f"old{number}" for number in count(1) if f"old{number}" not in taken)
    return [
        Path(f"{stem}{ending}").rename(stem.with_name(f"{short}{ending}.{last}"))
        for ending in in_the_way
    ]
