import random
from ctypes import sizeof

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.cpython import codes
from fleetprof_agent.runtimes.cpython.codes import UNREAD, Codes


def frames(known, *words):
    return [frame for each in known.frames(None, [words]) for frame in each]


def record(name):
    text = shared.cpython_text(bytes=len(name), width=1, data=name)
    return bytes(shared.cpython_code(minor=10, first_line=7, name=text)) + b"\xfe\x01"


def test_a_frame_is_named_once_its_code_has_come():
    known = Codes()
    assert (frames(known, 1, 0), known.is_final([(1, 0)])) == ([UNREAD], False)
    known.add_record(1, record(b"late"))
    assert [(frame.name, frame.line) for frame in frames(known, 1, 0)] == [("late", 8)]
    assert known.is_final([(1, 0)])


def test_workers_with_the_same_code_share_its_memory():
    known = Codes()
    first, second, again = (known.add_record(code_id, record(b"same")) for code_id in (1, 2, 2))
    assert first > 4 * second > again == 0


def test_the_frames_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(codes, "MAX_FRAMES_KEPT", 10)
    known = Codes()
    known.add_record(1, record(b"hot"))
    assert {frame.name for at in range(100) for frame in frames(known, 1, at)} == {"hot"}
    assert len(known._frames) <= 10


def test_any_bytes_give_text_that_can_be_written():
    chance, known = random.Random(1), Codes()
    for code_id in range(1000):
        code = shared.cpython_code.from_buffer_copy(chance.randbytes(sizeof(shared.cpython_code)))
        code.minor, code.name.width, code.file.width = (chance.randrange(n) for n in (15, 8, 8))
        code.name.bytes = chance.randrange(257)
        known.add_record(code_id, bytes(code) + chance.randbytes(50))
        (frame,) = frames(known, code_id, chance.choice([0, 2**32 - 2]))
        assert frame.name.encode()
        assert len(frame.file.encode()) < 2000
        assert 0 <= frame.line < 2**31
