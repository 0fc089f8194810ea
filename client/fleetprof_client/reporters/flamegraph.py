"""The flame graph as one HTML file. The page builds the tree; see page/tree.js for the data."""

import base64
import hashlib
import html
import json
from importlib import resources
from string import Template

from fleetprof.api.units import format_percent
from fleetprof.base.escaping import printable
from fleetprof_client.reporters import wording
from fleetprof_client.reporters.colours import hues_of
from fleetprof_client.reporters.paths import UNNAMED, Paths
from fleetprof_client.reporters.totals import Totals

HOW_TO_READ = "Width is a share of the profile. The x-axis is sorted by name, and is not time."
_ALARMS = ("LOSSY", "PARTIAL")
_SCRIPTS = ("tree.js", "canvas.js", "page.js")


def facts_of(totals: Totals, base: Totals | None, paths: Paths) -> list[tuple[str, str]]:
    facts = list(wording.header(totals))
    if not wording.describe_tax(totals):
        facts.append(("Tax", "not recorded"))
    is_code = [function.is_code for function in paths.functions]
    is_unnamed = [function.kind == UNNAMED for function in paths.functions]
    frames = unnamed = 0.0
    for path, (weight, _) in paths.weights.items():
        frames += weight * sum(map(is_code.__getitem__, path))
        unnamed += weight * sum(map(is_unnamed.__getitem__, path))
    if frames:
        facts.append(("Named", f"{format_percent(max(1 - unnamed / frames, 0))} of frames"))
    if base:
        described = wording.describe_base(totals, base)
        facts += [(label.replace("  ", "Base: "), value) for label, value in described]
    return facts


def flamegraph_html(totals: Totals, base: Totals | None = None) -> str:
    paths = Paths(totals, base)
    steps: list[float] = []
    for shared, path, weights in paths.in_order():
        steps += (shared, len(path) - shared, *path[shared:])
        steps += (round(weight, 4 + totals.decimals) for weight in weights)
    data = {
        "unit": printable(totals.unit),
        "decimals": totals.decimals,
        "hasBase": paths.has_base,
        "hues": list(hues_of(paths).items()),
        "languages": sorted({each.kind for each in paths.functions if each.is_source}),
        "functions": paths.functions,
        "steps": steps,
    }
    script, style = "".join(map(_asset, _SCRIPTS)), _asset("page.css")
    facts = (
        f'<div class="{"lossy" * value.startswith(_ALARMS)}">'
        f"<dt>{html.escape(label)}</dt><dd>{html.escape(value)}</dd></div>"
        for label, value in facts_of(totals, base, paths)
    )
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}",
        title=html.escape(wording.title(totals)),
        facts="".join(facts),
        how_to_read=HOW_TO_READ,
        # No name can then end the element, or begin a comment in it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        style=style,
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _digest(content: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
