"""The list-and-watch loop, on a scripted transport. Its users' tests have the real API server."""

import contextlib

from fleetprof.daemon.backoff import Backoff
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import ListWatch, Transport, run_blocking


def body(uid, version=1):
    return {"metadata": {"uid": uid, "resourceVersion": str(version)}}


def page(version, *uids, more=""):
    return {"items": [*map(body, uids)], "metadata": {"resourceVersion": version, "continue": more}}


def event(type, uid, version):
    return {"type": type, "object": body(uid, version)}


class Scripted(ListWatch):
    """Each answer is a page, a watch's events, or an error. It stops after the last."""

    def __init__(self, *answers):
        self.answers, self.requests, self.pauses, self.slept_s = list(answers), [], [], []
        transport = Transport.blocking(self.get, self.watch, self.slept_s.append)
        super().__init__(transport, "/things", Backoff(1, 8, jitter=False))
        run_blocking(self.run())

    def answer(self, verb, position):
        self.requests.append((verb, position))
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer

    def get(self, _path, query):
        return self.answer("list", query.get("continue"))

    def watch(self, _path, query):
        return contextlib.nullcontext(self.answer("watch", query["resourceVersion"]))

    def read(self, body):
        return body["metadata"]["resourceVersion"]

    def on_pause(self, failure):
        self.pauses.append((failure, sorted(self.objects)))
        self.is_stopped = not self.answers


def test_a_watch_starts_at_the_lists_version_and_resumes_at_its_last_event_or_bookmark():
    changes = [event("DELETED", "a", 6), event("MODIFIED", "b", 7), event("BOOKMARK", "", 9)]
    loop = Scripted(page("5", "a", more="next"), page("5", "b"), changes, [])
    assert loop.requests == [("list", None), ("list", "next"), ("watch", "5"), ("watch", "9")]
    assert loop.objects == {"b": "7"}


def test_the_last_whole_list_stands_through_failures_and_the_next_finds_what_was_deleted():
    lost = ApiError("lost")
    loop = Scripted(page("1", "a", "b"), lost, page("2", more="next"), lost, page("3", "b"), [])
    assert loop.pauses == [(lost, ["a", "b"]), (lost, ["a", "b"]), (None, ["b"])]
    assert loop.slept_s == [1, 2, 4]


def test_a_410_is_no_failure_but_a_malformed_event_is_and_both_lead_to_a_list():
    loop = Scripted(page("1"), ApiError("too old", 410), page("2"), [{"object": {}}], page("3"), [])
    assert [type(failure) for failure, _ in loop.pauses] == [type(None), KeyError, type(None)]
    assert [verb for verb, _ in loop.requests] == ["list", "watch"] * 3
