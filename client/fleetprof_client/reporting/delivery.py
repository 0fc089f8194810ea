"""Writes a fetched profile as the user asked, and keeps it when it can't be shown."""

import os
import shlex
import tempfile
import time
from collections.abc import Callable
from typing import Any

from fleetprof.base.private_files import write_privately
from fleetprof.base.short_names import short_name
from fleetprof.errors import FleetprofError
from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import SUFFIX, encode
from fleetprof_client.reporters.speedscope import Timelines
from fleetprof_client.reporting.inputs import read_all
from fleetprof_client.reporting.output import check_writable, write_out
from fleetprof_client.reporting.view import View, layout_for

BY_ENDING = {".folded": "folded", ".speedscope.json": "speedscope", ".json": "top", ".txt": "top"}


class Delivery:
    """Making one checks all that can be checked before the fetch."""

    def __init__(self, layout: str | None, **viewing: Any) -> None:
        output = viewing["output"]
        named = (each for ending, each in BY_ENDING.items() if output.lower().endswith(ending))
        otherwise = next(named, "top" if output == "-" else "pprof")
        layout = layout_for(layout or ("top" if viewing["as_json"] else None), output, otherwise)
        viewing["as_json"] |= layout == "top" and output.lower().endswith(".json")
        self._view = view = View(layout, **viewing)
        check_writable(output)
        base = read_all(view.base_files, output, timestamps=False, warn=view.warn)
        self._base = view.add_up(base, role="in the base, ") if view.base_files else None

    @property
    def wants_timestamps(self) -> bool:
        return self._view.layout == "speedscope"

    def deliver(
        self, profile: Profile, say: Callable[[str], None], with_remedies: bool = True
    ) -> None:
        """Without remedies where the agents' own, which are more exact, have been told."""
        view, timelines = self._view, Timelines(self._view.skip_lossy)
        kept = None
        try:
            if view.layout == "pprof":
                write_out(encode(profile), view.output)
                kept = view.output
                view.add_up([profile], with_remedies=with_remedies)
            else:
                totals = view.add_up([profile], timelines, with_remedies=with_remedies)
                view.show(totals, self._base, timelines)
        except FleetprofError as error:
            # Nodes keep it only so long, and an incident does not come again.
            if kept is None and profile.intervals:
                kept = _keep(profile, view.output)
            if kept not in (None, "-"):
                error.args = (
                    f"{error} What was fetched is in {kept}, which `fleetprof report "
                    f"{shlex.quote(str(kept))}` reads with the same flags.",
                )
            raise
        if view.output != "-":
            say(f"Wrote {view.output}.")


def _keep(profile: Profile, output: str) -> str | None:
    """Beside the output if it can be, under a name that nothing else has."""
    policy = short_name(profile.policy.replace("/", "_"), 100)
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    name = f"{policy}-{moment}-{os.urandom(2).hex()}.{profile.kind.lower()}{SUFFIX}"
    beside = "" if output.startswith(("/dev/", "/proc/")) else os.path.dirname(output)
    content = encode(profile)
    for folder in (beside, tempfile.gettempdir()):
        try:
            write_privately(path := os.path.join(folder, name), content)
        except OSError:
            continue
        return path
    return None
