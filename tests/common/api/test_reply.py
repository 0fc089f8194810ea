"""The expected bytes are written out by hand, as the module's docstring lays them down."""

import io

import pytest

from fleetprof.api import reply
from fleetprof.api.agent_pb2 import Notice, UploadEnd
from fleetprof.api.reply import Answer, Missing, Plan, Waiting
from fleetprof_client.fetch.reply_reader import ReplyError, read_reply


def frame(kind, slot, body=b""):
    return kind + slot.to_bytes(4, "big") + len(body).to_bytes(4, "big") + body


def opening(nodes):
    plan = b'{"nodes": %d, "confined_to": "", "departures_unknown": false}' % nodes
    return b"fleetprof-reply 1\n" + frame(b"P", 0, plan)


def answer(slot, size, **end):
    return frame(b"A", slot, b"a\n" + UploadEnd(bytes=size, **end).SerializeToString())


GONE = b'{"node": "b", "reason": "Broken", "message": "m"}'
WHOLE = b"".join(
    [
        *(opening(2), frame(b"C", 0, b"ab"), frame(b"C", 1, b"void"), frame(b"W", 0)),
        *(frame(b"C", 0, b"c"), frame(b"M", 1, GONE), answer(0, 3), frame(b"E", 2)),
    ]
)
EVENTS = [Plan(2), Waiting(), Missing("b", "Broken", "m"), Answer("a", b"abc", UploadEnd(bytes=3))]


def read(data):
    return list(read_reply(io.BytesIO(data).read))


def test_interleaved_nodes_are_put_together_however_the_bytes_arrive():
    source = io.BytesIO(WHOLE)
    assert read(WHOLE) == list(read_reply(lambda _: source.read(1))) == EVENTS


def test_the_operator_writes_that_format():
    frames = [reply.OPENING, reply.plan_frame(Plan(2)), reply.chunk_frame(0, b"ab")]
    frames += [reply.chunk_frame(1, b"void"), reply.waiting_frame(), reply.chunk_frame(0, b"c")]
    frames += [reply.missing_frame(1, EVENTS[2]), reply.answer_frame(0, "a", UploadEnd(bytes=3))]
    assert b"".join([*frames, reply.end_frame(2)]) == WHOLE


def test_a_reply_cut_at_any_byte_is_refused():
    for length in range(len(WHOLE)):
        with pytest.raises(ReplyError, match="cut off"):
            read(WHOLE[:length])


def test_a_later_releases_frames_and_fields_are_skipped():
    missing = frame(b"M", 0, GONE.replace(b"{", b'{"zone": 1, '))
    assert read(opening(1) + frame(b"Z", 9, b"new") + missing + frame(b"E", 1))[1:] == EVENTS[2:3]


def test_a_failed_node_has_no_profile():
    failed = answer(0, 0, failure=Notice(reason="TooLarge"))
    assert read(opening(1) + frame(b"C", 0, b"half") + failed + frame(b"E", 1))[1].profile == b""


DAMAGED = {
    "a later format": b"fleetprof-reply 2\n",
    "not fleetprof's operator": b"<html><body>Please log in</body></html>",
    "does not start with a plan": reply.OPENING + frame(b"E", 0),
    "lacks its nodes": reply.OPENING + frame(b"P", 0, b"[]"),
    "ends after 1 of 2 nodes": opening(2) + answer(0, 0) + frame(b"E", 1),
    "more nodes than its plan": opening(2) + answer(0, 0) * 2 + frame(b"E", 2),
    "has 2 of its 3 bytes": opening(1) + frame(b"C", 0, b"ab") + answer(0, 3),
    "a frame has 4294967295 bytes": opening(1) + b"C\0\0\0\0\xff\xff\xff\xff",
    "more at once": opening(99) + b"".join(frame(b"C", slot, b"x") for slot in range(99)),
    "is damaged": opening(1) + frame(b"A", 0, b"a\n\xff"),
}


@pytest.mark.parametrize("words", DAMAGED)
def test_a_damaged_or_foreign_reply_says_what_is_wrong(words):
    with pytest.raises(ReplyError, match=words):
        read(DAMAGED[words])
