"""The flame graph as a picture with no script, for a document or a ticket."""

import html
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from fleetprof.api.units import format_percent
from fleetprof.base.escaping import printable
from fleetprof_client.reporters.colours import hues_of
from fleetprof_client.reporters.flamegraph import HOW_TO_READ, facts_of
from fleetprof_client.reporters.paths import Function, Paths
from fleetprof_client.reporters.totals import Totals
from fleetprof_client.reporters.wording import title

_WIDTH, _MARGIN, _ROW, _CHARACTER = 1200, 10, 18, 7.3
_NARROWEST = 0.2
_MAX_DEPTH = 1024
_STYLE = (
    "text{font:12px monospace;fill:#111;pointer-events:none}.page{fill:#fff}"
    "@media(prefers-color-scheme:dark){.page{fill:#16181d}.note{fill:#ddd}}"
)


@dataclass(slots=True)
class _Box:
    function: int
    depth: int
    start: float
    base_start: float
    weight: float = 0
    base_weight: float = 0


def flamegraph_svg(totals: Totals, base: Totals | None = None) -> Iterator[str]:
    paths = Paths(totals, base)
    scale = (_WIDTH - 2 * _MARGIN) / (paths.whole or 1)
    boxes = [b for b in _boxes(paths) if b.weight * scale >= _NARROWEST and b.depth < _MAX_DEPTH]
    notes = [f"{label}: {value}" for label, value in facts_of(totals, base, paths)]
    notes += [HOW_TO_READ, "Red grew from the base, and blue shrank." if base else ""]
    hues = {} if base else hues_of(paths)
    height = (len(notes) + max((box.depth for box in boxes), default=0) + 3) * _ROW
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}">'
    yield f"<title>{html.escape(title(totals))}</title><style>{_STYLE}</style>"
    yield '<rect class="page" width="100%" height="100%"/>'
    for row, note in enumerate(notes, 1):
        yield f'<text class="note" x="{_MARGIN}" y="{row * _ROW}">{html.escape(note)}</text>'
    yield from _legend(hues, len(notes) * _ROW)
    for box in boxes:
        function = paths.functions[box.function]
        x, width = _MARGIN + box.start * scale, box.weight * scale
        y = height - _MARGIN - (box.depth + 1) * _ROW
        file = f" ({function.file})" if function.is_source and function.file else ""
        about = f"{function.name}{file}: {totals.figure(box.weight)} {printable(totals.unit)}, "
        about += format_percent(box.weight / paths.whole)
        about += f", from {format_percent(box.base_weight / paths.whole)}" if base else ""
        colour = _change_colour(box) if base else _colour(hues.get(function.kind), function.name)
        yield (
            f'<rect x="{x:.1f}" y="{y}" width="{width - min(width / 4, 0.6):.1f}" '
            f'height="{_ROW - 1}" fill="{colour}"><title>{html.escape(about)}</title></rect>'
        )
        if (fits := int((width - 6) / _CHARACTER)) >= 3:
            yield f'<text x="{x + 3:.1f}" y="{y + 13}">{html.escape(_label(function, fits))}</text>'
    yield "</svg>"


def _label(function: Function, fits: int) -> str:
    """A language's names begin with their package, and end with what tells them apart."""
    if len(name := function.name) <= fits:
        return name
    return f"…{name[1 - fits :]}" if function.is_source else f"{name[: fits - 1]}…"


def _legend(hues: dict[str, int | None], y: int) -> Iterator[str]:
    x: float = _MARGIN
    for kind, hue in hues.items():
        width = len(label := printable(kind)) * _CHARACTER + 12
        yield f'<path d="M{x:.1f} {y - 12}h{width:.1f}v{_ROW - 1}H{x:.1f}" fill="{_colour(hue)}"/>'
        yield f'<text x="{x + 6:.1f}" y="{y + 1}">{html.escape(label)}</text>'
        x += width + 4


def _boxes(paths: Paths) -> Iterator[_Box]:
    opened: list[_Box] = []
    position = base_position = 0.0
    for shared, path, (weight, base_weight) in (*paths.in_order(), (0, (), [0.0, 0.0])):
        while len(opened) > shared:
            box = opened.pop()
            box.weight, box.base_weight = position - box.start, base_position - box.base_start
            yield box
        opened += (_Box(path[at], at, position, base_position) for at in range(shared, len(path)))
        position, base_position = position + weight, base_position + base_weight


def _colour(hue: int | None, name: str = "") -> str:
    shade = zlib.crc32(name.encode()) % 14
    return f"hsl(0,0%,{72 + shade}%)" if hue is None else f"hsl({hue + shade},75%,{64 + shade}%)"


def _change_colour(box: _Box) -> str:
    change = (box.weight - box.base_weight) / max(box.weight, box.base_weight)
    return f"hsl({5 if change > 0 else 215},{abs(change) ** 0.5:.0%},{0.86 - abs(change) / 5:.0%})"
