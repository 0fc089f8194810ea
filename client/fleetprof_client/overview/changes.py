"""What differs between two overviews, as lines for a log or as JSON events."""

from collections.abc import Iterator
from typing import NamedTuple

from fleetprof.api.status import format_time
from fleetprof_client.overview import document, wording
from fleetprof_client.overview.layout import Span
from fleetprof_client.overview.model import NodeView, Note, Overview, Placement, PolicyView
from fleetprof_client.policy_names import reference

_FIGURE_NAMES = ("tax", "slowdown", "drops", "hz")


class Change(NamedTuple):
    """Of a policy, of a node, or with both names, of a policy on a node."""

    policy: str | None
    node: str | None
    before: PolicyView | Placement | NodeView | None
    after: PolicyView | Placement | NodeView | None
    """None: it is gone."""


def changes_between(old: Overview | None, new: Overview) -> Iterator[Change]:
    """A policy changes with its figures too. Nodes, being many, only with a verdict or a rate."""
    policies = {view.policy.label: view for view in old.policies} if old else {}
    for view in new.policies:
        name = view.policy.label
        before = policies.pop(name, None)
        if before is None or _policy_digest(before) != _policy_digest(view):
            yield Change(name, None, before, view)
        placements = {each.node: each for each in before.placements} if before else {}
        for placement in view.placements:
            was = placements.pop(placement.node, None)
            if was is None or _placement_digest(was) != _placement_digest(placement):
                yield Change(name, placement.node, was, placement)
        yield from (Change(name, node, was, None) for node, was in placements.items())
    yield from (Change(name, None, view, None) for name, view in policies.items())

    nodes = {view.name: view for view in old.nodes} if old else {}
    for node in new.nodes:
        earlier = nodes.pop(node.name, None)
        if earlier is None or _node_digest(earlier) != _node_digest(node):
            yield Change(None, node.name, earlier, node)
    yield from (Change(None, name, view, None) for name, view in nodes.items())


def _kinds(notes: tuple[Note, ...]) -> list[tuple[str, str, str]]:
    return [note.kind for note in notes]


def _policy_digest(view: PolicyView) -> object:
    figures = wording.policy_figures(view)
    return view.verdict, view.summary, figures, _kinds(view.notes), view.policy.status.last_breach


def _placement_digest(placement: Placement) -> object:
    return placement.verdict, placement.state, placement.frequency_hz, _kinds(placement.notes)


def _node_digest(view: NodeView) -> object:
    return view.verdict, _kinds(view.notes)


def change_json(change: Change, overview: Overview) -> document.Json:
    body = None
    if isinstance(change.after, PolicyView):
        body = document.policy_json(change.after)
    elif isinstance(change.after, Placement):
        body = document.placement_json(change.after)
    elif change.after is not None:
        body = document.node_json(change.after)
    namespace, _, name = (change.policy or "").rpartition("/")
    return event("changed" if body else "deleted", overview) | {
        "policy": name or None,
        "namespace": namespace or None,
        "node": change.node,
        "object": body,
    }


def event(name: str, overview: Overview) -> document.Json:
    return {"version": document.VERSION, "time": format_time(overview.time), "event": name}


def change_lines(change: Change, overview: Overview, limit: int | None) -> Iterator[str]:
    """Each starts with what it is about, so that it stands alone in a log."""
    names = change.policy and reference(change.policy), change.node and f"node/{change.node}"
    subject = " ".join(filter(None, names))
    before, after = change.before, change.after
    if after is None:
        yield f"{subject} is gone"
        return
    said = _kinds(before.notes) if before else []
    notes = [wording.note_text(note) for note in after.notes if note.kind not in said]
    if isinstance(after, PolicyView):
        figures, details = _named(wording.policy_figures(after)), notes
        breach = after.policy.status.last_breach
        known = before.policy.status.last_breach if isinstance(before, PolicyView) else None
        if breach and breach != known:
            details.append(wording.breach_text(breach, overview.time))
    elif isinstance(after, Placement):
        policy = next(v.policy for v in overview.policies if v.policy.label == change.policy)
        figures = _named(wording.placement_figures(after, policy))
        details = wording.drop_lines(after, limit)
    else:
        figures, details = f"tax={wording.node_tax(after).text}", notes
    yield f"{subject} {after.verdict} {figures}"
    yield from (f"{subject} {detail}" for detail in details)


def _named(figures: list[Span]) -> str:
    return " ".join(
        f"{name}={cell.text}" for name, cell in zip(_FIGURE_NAMES, figures, strict=True)
    )
