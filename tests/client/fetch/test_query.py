import time
from datetime import UTC, datetime

import pytest

from fleetprof.errors import BadInputError
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_client.fetch.query import Query, Span, span_of, workload_filter


def utc(day, hour, minute=0):
    return datetime(2026, 1, day, hour, minute, tzinfo=UTC).timestamp()


NOW = utc(5, 10)


@pytest.fixture(autouse=True)
def two_hours_east(monkeypatch):
    monkeypatch.setenv("TZ", "EAST-2")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((None, None, None), (utc(5, 9, 55), None)),
        (("1h30m", None, None), (utc(5, 8, 30), None)),
        ((None, "2026-01-05T09:00:00Z", "2026-01-05T11:30:00+02:00"), (utc(5, 9), utc(5, 9, 30))),
        ((None, "2026-01-05 09:00", "now"), (utc(5, 7), None)),
        ((None, "2h", "1h"), (utc(5, 8), utc(5, 9))),
        ((None, "9:15", "09:45Z"), (utc(5, 7, 15), utc(5, 9, 45))),
        ((None, "23:50", "00:10"), (utc(4, 21, 50), utc(4, 22, 10))),
        ((None, "11:00", "13:00"), (utc(5, 9), None)),
    ],
    ids=str,
)
def test_times_are_read_as_people_write_them(flags, expected):
    assert span_of(*flags, NOW) == Span(*expected)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("5", None, None), "not a duration with its unit"),
        (("0s", None, None), "longer than zero"),
        (("200h", None, None), "at most 7 days"),
        (("5m", "1h", None), "either it, or --from"),
        ((None, None, "1h"), "--to needs --from"),
        ((None, "1h", "2h"), "later than --from"),
        ((None, "11:00", "10:00"), "later than --from"),
        ((None, "2026-01-05T11:00:00Z", None), "in the future"),
        ((None, "yesterday", None), "is not a time"),
        ((None, "25:00", None), "is not a time"),
        ((None, "", None), "is not a time"),
    ],
    ids=str,
)
def test_a_bad_time_says_what_is_wrong(flags, words):
    with pytest.raises(BadInputError, match=words):
        span_of(*flags, NOW)


def test_ages_count_back_from_when_the_request_is_made(monkeypatch):
    query = Query("shop/web", ProfileKind.OFF_CPU, Span(NOW - 60, NOW - 10), pod="web-1")
    monkeypatch.setattr(time, "time", lambda: NOW + 5)
    spec = query.spec("ana", "0" * 64)
    assert (spec.from_age_ms, spec.to_age_ms) == (65_000, 15_000)
    assert (spec.policy, spec.profile, spec.pod) == ("shop/web", "OffCPU", "web-1")


def test_a_workload_is_named_as_kubectl_names_it():
    written = ["web", "deploy/web", "deployment.apps/web", "sts/db", "Rollout/web"]
    carried = ["web", "Deployment/web", "Deployment/web", "StatefulSet/db", "Rollout/web"]
    assert list(map(workload_filter, written)) == carried
    with pytest.raises(BadInputError, match="write --pod web-1"):
        workload_filter("pod/web-1")


@pytest.mark.parametrize("name", ["workload", "revision", "pod", "container"])
def test_an_empty_filter_is_not_taken_for_none(name):
    with pytest.raises(BadInputError, match=f"^--{name} "):
        Query("web", ProfileKind.ON_CPU, Span(NOW), **{name: ""})
