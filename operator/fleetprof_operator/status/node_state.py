"""The state of one policy on one node.

A NodeState is cheap, and is worked out for every node. Only the few nodes that appear in a status
get a full entry, with its messages.
"""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from fleetprof.api.protocol import REPORT_HEARTBEAT_S, Cause, State
from fleetprof.api.reasons import ReadyReason
from fleetprof.api.status import NodeEntry
from fleetprof.base.listing import some
from fleetprof.verdict.capped import ASK
from fleetprof.verdict.conditions import Verdict
from fleetprof.verdict.idle import Idle
from fleetprof.verdict.node import node_entry
from fleetprof.verdict.quality import Shares
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.reports import NEVER, UNMEASURED, Agent, Reading
from fleetprof_operator.state.resources import Moment, Revision

_SILENCE_S = 2 * REPORT_HEARTBEAT_S


class Phase(Enum):
    IN_FORCE = auto()
    IN_GRACE = auto()
    """Not in force, for less long than the grace. It takes nothing from a policy that is Ready."""
    STARTING = auto()
    """Not in force for longer than that, but the agent has only just come back."""
    FAILED = auto()
    STUCK = auto()
    MISSING = auto()


BROKEN = (Phase.FAILED, Phase.STUCK, Phase.MISSING)
_IN_FORCE, _MISSING = Phase.IN_FORCE, Phase.MISSING
"""Looking up a member of an enum is slow."""


class NodeState(NamedTuple):
    node: str
    phase: Phase
    joining: bool
    """It was matched after this generation began, and hasn't had the time to be measured."""
    state: str = ""
    frequency_hz: int = 0
    stack_depth: int = 0
    notices: tuple[str, ...] = ()
    targets: int = 0
    stale: bool = False
    tax: float | None = None
    slowdown: float | None = None
    drop_rate: float | None = None
    idle: Idle | None = None
    one_in: int = 0
    over_budget: bool | None = None
    breach: str = ""
    """The reason of OverBudget, where that is True."""
    judged: float | None = None
    """The figure that OverBudget rests on: the one that is over, or else the tax."""
    dropping: bool | None = None
    throttle_reason: str = ""
    """The reason of Throttled as last reported, however long ago."""
    throttled: bool | None = None
    quality: Shares | None = None
    export: str = ""
    """The reason of ExportFailed as last reported. Empty from an agent with no destination."""
    export_failed: bool | None = None


def node_state_of(fleet: Fleet, node: str, uid: str, revision: Revision, now_s: float) -> NodeState:
    matched_s = fleet.matched[uid].get(node)
    if matched_s is None:
        matched_s = fleet.nodes[node].since_s
    agent = fleet.agents.get(node)
    reading = agent.readings.get(uid) if agent else None
    if reading is not None and reading.facts.generation != revision.generation:
        reading = None
    phase = _phase(agent, reading, revision, matched_s, fleet.grace_s, now_s)
    measured_s = reading.measured_s if reading else NEVER
    joining = (
        measured_s < matched_s
        and revision.seen_s < matched_s
        and now_s <= matched_s + fleet.grace_s + revision.interval_s
        and phase not in BROKEN
    )
    if reading is None:
        return NodeState(node, phase, joining)

    limits, facts = revision.limits, reading.facts
    fresh = limits.is_fresh(now_s - measured_s)
    tax, slowdown, drop_rate, idle, quality = reading.figures if fresh else UNMEASURED
    breach = limits.cost_breach(tax, slowdown)
    judged = slowdown if breach and breach == Cause.TARGET_SLOWDOWN else tax
    # As verdict.throttling.is_current has it, which needs the report parsed.
    current = limits.is_fresh(now_s - reading.received_s) if facts.is_in_force else fresh
    if current and facts.suspension:
        breach, judged = facts.suspension
    known = phase is not _MISSING
    return NodeState(
        node,
        phase,
        joining,
        state=facts.state if known else "",
        frequency_hz=facts.frequency_hz,
        stack_depth=facts.stack_depth,
        notices=facts.notices,
        targets=reading.targets if known else 0,
        stale=not fresh and measured_s != NEVER,
        tax=tax,
        slowdown=slowdown,
        drop_rate=drop_rate,
        idle=idle,
        one_in=facts.one_in,
        quality=quality,
        over_budget=bool(breach) if breach or tax is not None else None,
        breach=breach,
        judged=judged,
        dropping=limits.dropping(drop_rate),
        throttle_reason=facts.throttle_reason,
        throttled=bool(facts.throttle_reason) if current else None,
        export=facts.export,
        export_failed=facts.export_failed if current else None,
    )


def _phase(
    agent: Agent | None,
    reading: Reading | None,
    revision: Revision,
    matched_s: float,
    grace_s: float,
    now_s: float,
) -> Phase:
    if agent is None:
        return Phase.IN_GRACE if now_s <= matched_s + grace_s else Phase.MISSING
    running = reading is not None and reading.facts.is_in_force
    if running and now_s <= agent.received_s + grace_s and agent.disconnected_s is None:
        return _IN_FORCE  # What the rest would find, for nearly every node.
    # A policy in force is reported on at least every other interval;
    # otherwise only the heartbeat is promised.
    silence_s = min(revision.limits.max_age_s, _SILENCE_S) if running else _SILENCE_S
    lost_s = agent.received_s + silence_s
    if agent.disconnected_s is not None:
        lost_s = min(lost_s, agent.disconnected_s)
    if now_s > max(lost_s, matched_s) + grace_s:
        return Phase.MISSING
    if running:
        return Phase.IN_FORCE
    if reading and reading.facts.state == State.FAILED:
        return Phase.FAILED
    in_force_s = reading.in_force_s if reading else NEVER
    if now_s <= max(matched_s, revision.seen_s, in_force_s) + grace_s:
        return Phase.IN_GRACE
    if now_s <= agent.connected_s + grace_s or now_s > lost_s:
        return Phase.STARTING
    return Phase.STUCK


def entry_of(
    fleet: Fleet,
    node_state: NodeState,
    uid: str,
    revision: Revision,
    now: Moment,
    previous: NodeEntry | None,
) -> NodeEntry:
    agent = fleet.agents.get(node_state.node)
    reading = agent.readings.get(uid) if agent else None
    return node_entry(
        node_state.node,
        revision.spec,
        revision.generation,
        reading.report if reading else None,
        now.s - reading.received_s if reading else 0.0,
        now.wall,
        previous,
        ready=absence(node_state.phase, [node_state.node], revision),
        host=agent.head.host if agent else None,
        caps=revision.caps,
    )


def absence(phase: Phase, nodes: Iterable[str], revision: Revision) -> Verdict | None:
    """Why nodes in this phase aren't Ready, where no report can say."""
    check, see = ("Check", "See")
    if revision.caps:
        check, see = (f"{ASK.capitalize()} {verb}" for verb in ("check", "see"))
    if phase is Phase.MISSING:
        return Verdict(
            "False",
            ReadyReason.AGENT_MISSING,
            f"No agent is reporting from {some(nodes)}. {check} that it runs there and can reach "
            "the operator, or narrow spec.nodeSelector.",
        )
    if phase is Phase.STUCK:
        return Verdict(
            "False",
            ReadyReason.AGENT_STUCK,
            f"The agent on {some(nodes)} is connected, but has not put generation "
            f"{revision.generation} in force. {see} its log.",
        )
    return None
