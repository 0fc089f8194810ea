"""What must hold throughout. Each check takes a History, and yields its violations in words."""

from collections import defaultdict

from tests.faults.history import Span

HZ = 997
INTERVAL_S = 1
_FRESH_S = 3 * INTERVAL_S
_TRANSIT_S = 2.0
"""How long a report may wait for a busy operator to read it."""
_EDGE_S = 0.1
"""How well the edge of a gap is known."""
_SLEEP_S = 0.335
_MEASURED_CONDITIONS = ("OverBudget", "SamplesDropped")


def is_healthy(claim):
    return any(claim.verdicts.get(each, "").startswith("False/") for each in _MEASURED_CONDITIONS)


def unfounded_health(history):
    """Within budget needs a fresh measurement, and Profiling a report, of that very generation."""
    reports = defaultdict(list)
    for heard in history.heard:
        reports[heard.uid, heard.generation].append(heard)
    for claim in history.claims:
        known = [h for h in reports[claim.uid, claim.generation] if h.delivered_s <= claim.seen_s]
        what = f"{claim.where}, generation {claim.generation}, has {claim.verdicts}"
        times_s = [heard.measured_s for heard in known if heard.measured_s is not None]
        if is_healthy(claim) and not times_s:
            yield f"{what}, and no measurement had reached the operator"
        elif is_healthy(claim) and (age_s := claim.judged_s - max(times_s)) > _FRESH_S + _TRANSIT_S:
            yield f"{what}, on a measurement that was {age_s:.1f} s old"
        is_profiling = any(heard.state == "Profiling" for heard in known)
        if claim.verdicts.get("Ready") == "True/Profiling" and not is_profiling:
            yield f"{what}, and the agent had not said so"


def _due(kind, round):
    """The least and the most that a round can have, and when it earns that."""
    if kind == "OffCPU":
        away = Span(round.worked_until_s, round.end_s)
        return 0.5 * _SLEEP_S * 1e9, 1.2 * (away.end_s - away.start_s) * 1e9, away
    # A run holds a tick more or less by its phase, and one more that a theft had put off.
    ticks, work = round.ran_s * HZ, Span(round.start_s, round.worked_until_s)
    # Tasks that wake each other can cut a round into dozens of slices, which all miss the ticks.
    slices = max(round.runs, round.preemptions + 1)
    return 0.5 * (ticks - slices), ticks + 2 * round.runs + 1, work


def double_counts(history):
    for answer in history.answers:
        for round in history.rounds:
            _, most, _ = _due(answer.kind, round)
            if (count := answer.by_round.get(round.number, 0)) > most:
                yield f"{_name(answer)} has {count} for {round}, which can have {most:.0f}"


def hidden_gaps(history):
    """What an answer lacks lies in a gap, which is a loss if the agent was sampling then."""
    for answer in history.answers:
        lacking = {}
        for round in history.rounds:
            least, _, span = _due(answer.kind, round)
            count = answer.by_round.get(round.number, 0)
            if count >= least or not _is_within(span, answer.span):
                continue
            gaps = [gap for gap in answer.gaps if gap.span.meets(span, _EDGE_S)]
            if not gaps:
                lacking[round] = 1 if answer.kind == "OffCPU" else least - count
            elif not any(gap.lost for gap in gaps) and span.start_s > history.sampling[0].start_s:
                yield f"{_name(answer)} lacks {round}, and tells no loss: {gaps}"
        if sum(lacking.values()) > answer.dropped:
            drops = f"{answer.dropped} drops and the gaps {answer.gaps}"
            yield f"{_name(answer)} has {drops}, yet lacks {list(lacking)}"


def needless_gaps(history):
    """Only the agent's death or a full disk costs samples: no other fault stops the sampling."""
    for answer in history.answers:
        for gap in answer.gaps:
            if gap.reason == "Pending":
                is_needed = gap.span.end_s >= answer.span.end_s - _EDGE_S
            elif gap.reason == "DiskFull":
                is_needed = any(each.start_s < answer.received_s for each in history.disk_full)
            else:
                is_needed = not any(_is_within(gap.span, each) for each in history.sampling)
            if not is_needed:
                yield f"{_name(answer)} has {gap}, which no fault explains"


def _is_within(inner, outer):
    return outer.start_s + _EDGE_S <= inner.start_s and inner.end_s <= outer.end_s - _EDGE_S


def _name(answer):
    return f"the {answer.kind} answer at {answer.received_s:.1f} s"


def violations(history):
    checks = (unfounded_health, double_counts, hidden_gaps, needless_gaps)
    return [f"{check.__name__}: {each}" for check in checks for each in check(history)]
