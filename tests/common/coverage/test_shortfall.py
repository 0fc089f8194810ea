"""The words for what a reply lacks."""

import json

import pytest

from fleetprof.api import reply
from fleetprof.api.agent_pb2 import UploadEnd
from fleetprof.api.protocol import GapReason
from fleetprof.coverage.shortfall import Asked, Pauses, lacks
from fleetprof.profiles.coverage import Coverage, describe_missing

NOON_S = 1767614400
HOUR = Asked(NOON_S - 3600, NOON_S, NOON_S)


def answer(*gaps, node="worker-3"):
    fields = ("from_age_s", "to_age_s", "reason", "lost", "message")
    gaps = [dict(zip(fields, gap, strict=False)) for gap in gaps]
    return reply.Answer(node, b"", UploadEnd(gaps=gaps, clock_ns=NOON_S * 10**9))


def told(*events):
    return describe_missing(each for event in events for each in lacks(event, HOUR))


def test_a_short_gap_in_an_hour_reads_as_that():
    assert told(answer((1802, 1801, "AgentStopped", True), (1801, 1800, "Starting", True))) == (
        "worker-3 lacks 2 s of 1 h (0.0556%), from 2026-01-05T11:29:58Z to 2026-01-05T11:30:00Z: "
        "its agent was stopped"
    )


def test_the_share_is_of_the_time_in_which_samples_were_due():
    event = answer(
        (3600, 50, "NotCreated"),
        (30, 20, "Failed", True, "NoBTF"),
        (15, 0, "Failed", True, "NoBTF"),
    )
    assert "lacks 25 s of 50 s (50%), in 2 gaps between " in told(event)
    assert told(event).endswith("the policy had failed there (NoBTF)")


def test_an_upgrade_of_many_nodes_is_one_phrase_after_a_larger_loss():
    upgraded = [
        answer((100 + n, 98 + n - n / 100, "AgentStopped", True), node=f"n{n}") for n in range(100)
    ]
    larger, upgrade = told(*upgraded, answer((900, 0, "DiskFull", True))).split("; ")
    assert larger.startswith("worker-3 lacks 15 min of 1 h (25%)")
    assert "92 more, the worst, n99, lacks 3 s of 1 h" in upgrade


def test_time_before_the_policy_or_in_its_owner_s_pause_is_said_once_and_is_no_loss():
    pauses = Pauses()
    for node in "ab":
        event = answer(
            (3600, 600, "NotCreated"), (90, 0, "Suspended"), (99, 90, "NoTargets"), node=node
        )
        assert lacks(event, HOUR) == []
        pauses.hear(event, HOUR)
    before, suspended = pauses.notes()
    assert before.startswith("the policy did not exist yet for 50 min of the span, from 2026")
    assert suspended.startswith("the policy was suspended by its owner for 90 s of the span")


@pytest.mark.parametrize("reason", list(GapReason)[list(GapReason).index(GapReason.STARTING) :])
def test_every_cause_of_a_loss_has_its_own_words(reason):
    assert "gives the reason" not in told(answer((9, 0, reason, True)))
    assert "gives the reason Later" in told(answer((9, 0, "Later", True)))


def test_a_gap_s_times_are_in_the_json_and_read_back():
    coverage = Coverage(missing=tuple(lacks(answer((9, 2, "Evicted", True)), HOUR)))
    document = json.loads(json.dumps(coverage.to_json()))
    [entry] = document["missing"]
    assert (entry["startNs"], entry["lostNs"]) == ((NOON_S - 9) * 10**9, 7 * 10**9)
    assert Coverage.from_json(document) == coverage
