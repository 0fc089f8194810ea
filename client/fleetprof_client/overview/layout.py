"""Lines, tables and paragraphs. Every piece of text passes through `printable` on its way in."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fleetprof.base.escaping import printable

_GAP = "  "
_LONGEST_PADDED_NAME = 48


class Span(NamedTuple):
    text: str
    style: str = ""


Line = list[Span]


class Row(NamedTuple):
    cells: Sequence[Span]
    details: Sequence[str] = ()
    """Paragraphs that go below it."""


def plain(line: Line) -> str:
    return "".join(span.text for span in line).rstrip()


def paragraph(text: str, width: int | None, indent: int = 0, style: str = "") -> Iterator[Line]:
    """Without a width it is one line, so that grep finds the whole of it."""
    margin, text = " " * indent, printable(text)
    lines = [margin + text]
    if width is not None:
        lines = textwrap.wrap(
            text,
            max(width, indent + 20),
            initial_indent=margin,
            subsequent_indent=margin + _GAP,
            break_on_hyphens=False,
        )
    return ([Span(line, style)] for line in lines)


def table(
    headings: Sequence[str], rows: Sequence[Row], width: int | None, indent: int = 0
) -> Iterator[Line]:
    """A name is never cut: one too long for its column gets a line of its own."""
    rows = [Row([Span(heading, "bold") for heading in headings]), *rows]
    grid = [[Span(printable(cell.text), cell.style) for cell in row.cells] for row in rows]
    widths = [max(len(cell.text) for cell in column) for column in zip(*grid, strict=True)]
    longest = _LONGEST_PADDED_NAME
    if width is not None:
        longest = width - indent - sum(widths[1:]) - len(_GAP) * len(widths[1:])
    fitting = (len(cells[0].text) for cells in grid if len(cells[0].text) <= longest)
    widths[0] = max(len(headings[0]), *fitting, 0)

    for row, cells in zip(rows, grid, strict=True):
        if width is not None and len(cells[0].text) > widths[0]:
            yield from paragraph(cells[0].text, width, indent)
            cells[0] = Span("")
        line = [Span(" " * indent)]
        for cell, column_width in zip(cells, widths, strict=True):
            line += [cell, Span(" " * (column_width - len(cell.text)) + _GAP)]
        yield line[:-1]
        for detail in row.details:
            yield from paragraph(detail, width, indent + len(_GAP))
