"""An overview for people: the policies, what there is to say of each, and then the nodes."""

from collections.abc import Iterator, Sequence

from fleetprof.api.status import format_time
from fleetprof.verdict.conditions import READY, find
from fleetprof.verdict.quality import quality_lines
from fleetprof_client.overview import wording
from fleetprof_client.overview.layout import Line, Row, Span, paragraph, table
from fleetprof_client.overview.model import FLAGGED, NodeView, Note, Overview, Placement, PolicyView
from fleetprof_client.policy_names import reference

_INDENT = 2


def overview_lines(overview: Overview, limit: int | None, width: int | None) -> Iterator[Line]:
    """`limit` bounds the rows of each table, and `width` the length of a line."""
    shown = overview.policies[:limit]
    if shown:
        headings = ["POLICY", "VERDICT", "NODES", *wording.FIGURE_HEADINGS]
        yield from table(headings, [_policy_row(view) for view in shown], width)
        yield from _left_out(overview.policies, limit, width)
        yield []
    for view in shown:
        if lines := list(_about(view, overview, limit, width)):
            yield from paragraph(reference(view.policy.label), width, style="bold")
            yield from lines
            yield []
    if overview.nodes:
        headings = ["NODE", "VERDICT", "POLICIES", "TAX/CEILING", "AGENT"]
        yield from table(headings, [_node_row(view) for view in overview.nodes[:limit]], width)
        yield from _left_out(overview.nodes, limit, width)
        yield []


def _policy_row(view: PolicyView) -> Row:
    summary = view.summary
    nodes = f"{summary.profiling_nodes}/{summary.matched_nodes}" if summary else "-"
    verdict = wording.verdict_cell(view.verdict)
    return Row([Span(view.policy.label), verdict, Span(nodes), *wording.policy_figures(view)])


def _about(
    view: PolicyView, overview: Overview, limit: int | None, width: int | None
) -> Iterator[Line]:
    """Among many policies, only what needs attention. For one, or without a limit, all of it."""
    in_full = overview.only is not None or limit is None
    status, notes = view.policy.status, list(view.notes)
    ready = find(status.conditions, READY)
    if in_full and ready and view.summary and all(note.type != READY for note in notes):
        notes.append(Note(READY, ready.status, ready.reason, ready.message))
    texts = [wording.note_text(note) for note in notes]
    if in_full and view.summary and status.measured_at:
        texts.append(
            f"Judged at {format_time(status.measured_at)}. "
            f"budget.action is {view.policy.budget.action}."
        )
    if status.last_breach:
        texts.append(wording.breach_text(status.last_breach, overview.time))
    for text in texts:
        yield from paragraph(text, width, _INDENT)

    # Without a status to believe, every node would only repeat that.
    worth_a_row = view.summary is not None
    placements = [p for p in view.placements if in_full or (worth_a_row and p.verdict.is_trouble)]
    if placements:
        rows = list(_placement_rows(placements[:limit], view, in_full, limit))
        yield from table(("NODE", "VERDICT", *wording.FIGURE_HEADINGS), rows, width, _INDENT)
        yield from _left_out(placements, limit, width, _INDENT)


def _placement_rows(
    placements: Sequence[Placement], view: PolicyView, in_full: bool, limit: int | None
) -> Iterator[Row]:
    """A node's message is left out where one above has the same reason: it would read alike."""
    said = {note.kind for note in view.notes}
    for placement in placements:
        details = wording.drop_lines(placement, limit)
        if in_full:
            details += quality_lines(placement.figures.quality)
            details += [wording.note_text(n) for n in placement.notes if n.kind not in said]
            said.update(note.kind for note in placement.notes)
        verdict = wording.verdict_cell(placement.verdict)
        figures = wording.placement_figures(placement, view.policy)
        yield Row([Span(placement.node), verdict, *figures], details)


def _node_row(view: NodeView) -> Row:
    cells = [
        Span(view.name),
        wording.verdict_cell(view.verdict),
        Span(str(view.policies)),
        wording.node_tax(view),
        Span(view.status.agent_version or "-"),
    ]
    return Row(cells, [wording.note_text(note) for note in view.notes])


def _left_out(
    rows: Sequence[PolicyView | Placement | NodeView],
    limit: int | None,
    width: int | None,
    indent: int = 0,
) -> Iterator[Line]:
    if limit is not None and (rest := rows[limit:]):
        flagged = sum(row.verdict in FLAGGED for row in rest)
        text = f"... and {len(rest):,} more, {flagged:,} of them flagged. --limit 0 shows all."
        yield from paragraph(text, width, indent, "dim")
