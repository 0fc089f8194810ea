"""Each check of the fault suite passes a sound history, and fails one with a single flaw."""

import math
from dataclasses import replace

import pytest

from fleetprof.api.agent_pb2 import Notice, PolicyReport, Report
from tests.faults import convergence, invariants, soak
from tests.faults.history import Answer, Claim, Gap, Heard, History, Round, Span
from tests.faults.schedule import KINDS, schedule

HEALTHY = {
    "Ready": "True/Profiling",
    "OverBudget": "False/WithinBudget",
    "SamplesDropped": "False/WithinBudget",
}
ROUNDS = [Round(n, n + 0.3, n + 0.315, n + 0.65, 0.015, 1, 0) for n in range(20)]
CRASH = Gap(Span(8, 11), "Interrupted", lost=True)
HEARD = Heard(delivered_s=5, uid="u", generation=2, state="Profiling", measured_s=4.9)
CLAIM = Claim("pp/p", seen_s=7.5, judged_s=7, uid="u", generation=2, verdicts=HEALTHY)


def answer(kind="OnCPU", times=None, dropped=0, gaps=(CRASH,)):
    """The agent was killed at 9 s, and lost rounds 8 to 10. `times` multiplies a round's count."""
    each = 15 if kind == "OnCPU" else 335e6
    times = {8: 0, 9: 0, 10: 0} | (times or {})
    counts = {number: each * times.get(number, 1) for number in range(20)}
    return {"answers": [Answer(kind, Span(0, 20), counts, dropped, list(gaps), received_s=21)]}


def preempted(times):
    """Round 3 has a third of its samples."""
    rounds = [*ROUNDS[:3], ROUNDS[3]._replace(preemptions=times), *ROUNDS[4:]]
    return {"rounds": rounds, **answer(times={3: 1 / 3})}


SOUND = History(
    [HEARD], [CLAIM], rounds=ROUNDS, sampling=[Span(0, 9), Span(11, math.inf)], **answer()
)
UNWRITTEN = answer(times={15: 0}, gaps=[CRASH, Gap(Span(15, 16), "DiskFull", lost=True)])
EVICTED = answer(times={0: 0}, gaps=[CRASH, Gap(Span(0, 1), "DiskFull", lost=True)])

FLAWS = {
    "an old measurement": ("unfounded_health", {"claims": [CLAIM._replace(judged_s=11)]}),
    "no measurement": ("unfounded_health", {"heard": [HEARD._replace(measured_s=None)]}),
    "another generation's": ("unfounded_health", {"heard": [HEARD._replace(generation=1)]}),
    "a namesake's": ("unfounded_health", {"heard": [HEARD._replace(uid="v")]}),
    "one that came later": ("unfounded_health", {"heard": [HEARD._replace(delivered_s=8)]}),
    "ready while starting": ("unfounded_health", {"heard": [HEARD._replace(state="Starting")]}),
    "samples twice": ("double_counts", answer(times={3: 2})),
    "a block twice": ("double_counts", answer("OffCPU", {3: 2})),
    "no gap": ("hidden_gaps", answer(gaps=[])),
    "no gap off-CPU": ("hidden_gaps", answer("OffCPU", gaps=[])),
    "one unseen sleep": ("hidden_gaps", answer("OffCPU", {3: 0})),
    "a short gap": ("hidden_gaps", answer(gaps=[CRASH._replace(span=Span(9, 11))])),
    "a loss as a pause": ("hidden_gaps", answer(gaps=[Gap(CRASH.span, "NotProfiling", False)])),
    "too few drops": ("hidden_gaps", answer(times={3: 0}, dropped=1)),
    "too few preemptions": ("hidden_gaps", preempted(2)),
    "a pause": ("needless_gaps", answer(gaps=[CRASH, Gap(Span(14, 16), "NotProfiling", False)])),
    "unwritten with free space": ("needless_gaps", UNWRITTEN),
    "evicted with free space": ("needless_gaps", EVICTED),
    "a full disk as a full store": (
        "needless_gaps",
        {**answer(gaps=[CRASH, Gap(Span(2, 3), "Evicted", True)]), "disk_full": [Span(14, 16)]},
    ),
    "pending for good": ("needless_gaps", answer(gaps=[CRASH, Gap(Span(2, 3), "Pending", True)])),
}
EXCUSES = {
    "as it is": {},
    "off-CPU": answer("OffCPU"),
    "counted drops": answer(times={3: 0}, dropped=15),
    "a round in slices": preempted(70),
    "unwritten": {**UNWRITTEN, "disk_full": [Span(14.5, 16.5)]},
    "evicted": {**EVICTED, "disk_full": [Span(14.5, 16.5)]},
    "unknown": {"claims": [CLAIM._replace(judged_s=60, verdicts={"OverBudget": "Unknown/Stale"})]},
}


@pytest.mark.parametrize("changes", EXCUSES.values(), ids=EXCUSES)
def test_a_sound_history_passes(changes):
    assert invariants.violations(replace(SOUND, **changes)) == []


@pytest.mark.parametrize(("check", "changes"), FLAWS.values(), ids=FLAWS)
def test_a_flaw_fails_its_own_check(check, changes):
    found = invariants.violations(replace(SOUND, **changes))
    assert {each.partition(":")[0] for each in found} == {check}


def differences(observed=2, verdicts=None, running=(2,), notices=(), listed=2, timers=1, since_s=0):
    conditions = [
        {"type": type, "status": verdict.split("/")[0], "reason": verdict.split("/")[1]}
        for type, verdict in (HEALTHY | (verdicts or {})).items()
    ]
    status = {"observedGeneration": observed, "measuredAt": "1970-01-01T00:01:00Z"}
    policy = {
        "metadata": {"name": "p", "uid": "u", "generation": 2},
        "spec": {"sampling": {"frequencyHz": 19}},
        "status": status | {"conditions": conditions},
    }
    node = {"agentConnected": True, "policies": [{"name": "p", "generation": listed}]}
    parts = [PolicyReport(uid="u", generation=each, notices=notices) for each in running]
    timers *= convergence.CPUS
    return list(convergence.differences([policy], node, Report(policies=parts), timers, since_s))


LAGS = {
    "observed": 1,
    "verdicts": {"OverBudget": "Unknown/MeasurementStale"},
    "running": (1,),
    "notices": [Notice(reason="ProfileNotWritten")],
    "listed": 1,
    "timers": 2,
    "since_s": 61,
}


@pytest.mark.parametrize("part", LAGS)
def test_each_part_that_lags_is_a_difference(part):
    assert differences() == []
    assert len(differences(**{part: LAGS[part]})) == 1


def test_the_soak_tells_a_leak_from_a_warm_up_and_from_peaks():
    def readings(memory_mb=lambda s: 90, descriptors=lambda s: 40):
        return [soak.Use(memory_mb(s), descriptors(s), 9) for s in range(1800)]

    assert soak.growing(readings(memory_mb=lambda s: 60 + min(s, 300) / 10)) == []
    assert soak.growing(readings(descriptors=lambda s: 40 + 30 * (s % 20 == 0))) == []
    assert soak.growing(readings(memory_mb=lambda s: 90 + s / 100)) == ["memory_mb"]
    assert soak.growing(readings(descriptors=lambda s: 40 + s // 30)) == ["descriptors"]


def test_a_seed_gives_one_schedule_with_every_kind_in_each_lap():
    assert schedule(5, 2) == schedule(5, 2) != schedule(6, 2)
    assert sorted(fault.kind for fault in schedule(5, 2)) == sorted(2 * KINDS)
