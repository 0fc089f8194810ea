"""Ready, Reconciling and Stalled for a policy, from the states of its nodes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from fleetprof.api.describe import describe_nodes, describe_target
from fleetprof.api.protocol import State
from fleetprof.api.reasons import ReadyReason
from fleetprof.api.status import Condition
from fleetprof.base.listing import some
from fleetprof.verdict.capped import ASK
from fleetprof.verdict.conditions import (
    READY,
    RECONCILING,
    STALLED,
    THROTTLED,
    Verdict,
    counted,
    sentence,
)
from fleetprof.verdict.idle import Idle, in_words
from fleetprof.verdict.node import activity
from fleetprof_operator.state.namespaces import MAX_SELECTED, Selection
from fleetprof_operator.state.resources import Policy, Revision
from fleetprof_operator.status.node_state import BROKEN, NodeState, Phase, absence

_MAX_NOTICES = 3

OnNode = Callable[[NodeState, str], Verdict]
"""A node's own verdict of a type."""


def invalid(policy: Policy) -> dict[str, Verdict]:
    if policy.refusal:
        return _with_progress(Verdict("False", *policy.refusal), stalled=True)
    running = "It runs nowhere." if policy.namespace else "Whatever was running is left as it was."
    if policy.revision:
        running = f"Generation {policy.revision.generation} stays in force."
    upgrade = f"{ASK} upgrade" if policy.namespace else "upgrade"
    message = (
        f"The operator cannot read generation {policy.generation}. {running} Correct the spec, "
        f"or {upgrade} the operator if the CRD is newer. {sentence(policy.error or '')}"
    )
    return _with_progress(Verdict("False", ReadyReason.INVALID_SPEC, message), stalled=True)


def readiness(
    revision: Revision,
    node_states: Sequence[NodeState],
    previous: Condition | None,
    on_node: OnNode,
) -> dict[str, Verdict]:
    """`previous` is this generation's stored Ready condition. `node_states` are sorted by name."""
    by_phase: dict[Phase, list[NodeState]] = defaultdict(list)
    for each in node_states:
        by_phase[each.phase].append(each)
    running = by_phase[Phase.IN_FORCE]
    waiting = by_phase[Phase.IN_GRACE] + by_phase[Phase.STARTING]
    progress = (
        f"Generation {revision.generation} is in force on {len(running)} of "
        f"{counted(len(node_states), 'node')}."
    )

    causes = [_cause(by_phase[phase], revision, on_node) for phase in BROKEN if by_phase[phase]]
    if causes:
        message = " ".join([*(cause.message for cause in causes), progress])
        return _with_progress(Verdict("False", causes[0].reason, message), stalled=True)

    awaited = f"Waiting for the agent on {some(each.node for each in waiting)}."
    was_ready = previous is not None and previous.status == "True"
    is_graced = all(each.phase is Phase.IN_GRACE for each in waiting)
    is_joining = running and all(each.joining for each in waiting)
    if waiting and not (is_graced and (was_ready or is_joining)):
        message = f"{progress} {awaited} The target is {describe_target(revision.spec)}."
        return _with_progress(Verdict("False", ReadyReason.PROGRESSING, message))

    if running:
        reason, message = _activity(revision, running)
        # A node whose agent is restarting counts too, so that a rollout changes no reason.
        if reason == State.PROFILING and any(each.throttle_reason for each in node_states):
            reason = THROTTLED
    elif waiting:
        kept = previous is not None and previous.reason != ReadyReason.NO_NODES
        reason = previous.reason if previous and kept else ReadyReason.NODES_JOINING
        message = f"The target is {describe_target(revision.spec)}."
    else:
        reason = ReadyReason.NO_NODES
        message = (
            f"Not profiling {describe_target(revision.spec)}: no Ready Linux node matches. "
            f"The policy selects {describe_nodes(revision.spec)}."
        )
    return _with_progress(Verdict("True", reason, f"{message} {awaited}" if waiting else message))


def with_namespaces(
    verdicts: dict[str, Verdict], selection: Selection, problem: str | None
) -> dict[str, Verdict]:
    """The same for a policy with a namespaceSelector, and what that matches."""
    if problem is not None:
        message = (
            f"target.pods.namespaceSelector is not followed, because {problem}. "
            "docs/install.md has the role."
        )
        return _with_progress(
            Verdict("False", ReadyReason.NAMESPACES_UNREADABLE, message), stalled=True
        )
    ready, count = verdicts[READY], len(selection.matching)
    if ready.status != "True":
        return verdicts
    words = f"The namespaceSelector matches {some(selection.names) or 'no namespace'}."
    if count > MAX_SELECTED:
        words = (
            f"The namespaceSelector matches {count} namespaces, and only the oldest "
            f"{MAX_SELECTED} are profiled: split the policy."
        )
    return verdicts | {READY: ready._replace(message=f"{ready.message} {words}")}


def _with_progress(ready: Verdict, stalled: bool = False) -> dict[str, Verdict]:
    verdicts = {
        READY: ready,
        RECONCILING: Verdict("False", ready.reason, "No change is being rolled out."),
        STALLED: Verdict("False", ready.reason, "Nothing keeps the policy from running."),
    }
    if ready.status != "True":
        verdicts[STALLED if stalled else RECONCILING] = ready._replace(status="True")
    return verdicts


def _cause(broken: Sequence[NodeState], revision: Revision, on_node: OnNode) -> Verdict:
    names = [each.node for each in broken]
    if verdict := absence(broken[0].phase, names, revision):
        return verdict
    verdict = on_node(broken[0], READY)
    others = f" It also failed on {some(names[1:])}." if names[1:] else ""
    return verdict._replace(message=verdict.message + others)


def _activity(revision: Revision, running: Sequence[NodeState]) -> tuple[str, str]:
    states = Counter(each.state for each in running)
    telling = (state.value for state in (State.PROFILING, State.BUDGET_SUSPENDED) if states[state])
    state = next(telling, states.most_common(1)[0][0])
    alike = [each for each in running if each.state == state]
    spec, where = revision.spec, f"on {counted(len(alike), 'node')}"
    rate_hz = max(each.frequency_hz for each in alike) or spec.sampling.frequency_hz
    depth = max(each.stack_depth for each in alike) or spec.sampling.stack_depth
    words = [activity(spec, state, where, rate_hz, depth)]
    if state == State.PROFILING:
        words += _why_empty(alike, revision)
        if held := [each.node for each in running if each.throttle_reason]:
            words.append(f"Throttled or suspended on {some(held, 1)}, to hold a budget.")
    if state != State.NO_TARGETS and states[State.NO_TARGETS]:
        idle = (each.node for each in running if each.state == State.NO_TARGETS)
        words.append(f"Zero targets on {some(idle, 1)}.")

    noticed: dict[str, list[str]] = defaultdict(list)
    for each in running:
        for notice in dict.fromkeys(each.notices):
            noticed[notice].append(each.node)
    commonest = sorted(noticed.items(), key=lambda item: -len(item[1]))
    words += [f"On {some(on, 1)}: {sentence(notice)}" for notice, on in commonest[:_MAX_NOTICES]]
    if len(commonest) > _MAX_NOTICES:
        # A tenant may not read those.
        where = "Other nodes have" if revision.caps else "The ProfilingNodes have"
        words.append(f"{where} more notices.")
    return state, " ".join(words)


def _why_empty(profiling: Sequence[NodeState], revision: Revision) -> list[str]:
    """Only if no node has samples: in a fleet, which of them are idle changes all the time."""
    causes = {each.idle for each in profiling if each.drop_rate is not None}
    if not causes or None in causes:
        return []
    worst_first = (Idle.ALL_LOST, Idle.NO_BLOCKS, Idle.NOT_ON_CPU)
    return [next(in_words(cause, revision.caps) for cause in worst_first if cause in causes)]
