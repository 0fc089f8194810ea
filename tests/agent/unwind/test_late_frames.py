"""Which runtime frames a stack has, of those that the tick read and those of a late walk."""

from array import array

import pytest

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.collectors.stacks import RawStack
from fleetprof_agent.unwind.late.stack import LateStack
from fleetprof_agent.unwind.late.walker import Walk
from fleetprof_agent.unwind.stops import Stop, with_stop

JIT, HEAP = 1, 2


def frame(place, word, mark=0):
    return bytes(shared.runtime_frame(JIT if mark else HEAP, mark, place, (word, 0)))


def words(*frames):
    return array("Q", b"".join(frames)).tolist()


def sampled(sure_frames, *frames):
    header = shared.stack_header(user_frames=sure_frames, runtime_frames=len(frames))
    return LateStack(bytes(header) + bytes(8 * sure_frames) + b"".join(frames))


def walked(stack, native_frames, *frames, flags=shared.STACK_REACHED_NULL, first=0, live=True):
    stack.take(Walk(flags, range(native_frames), words(*frames), None, set(), first, live))
    return RawStack(stack.record, None).decode().runtime_words


def test_a_frame_has_the_ticks_words_and_the_late_walks_place():
    stack = sampled(1, frame(1, 10, mark=5), frame(1, 11, mark=5), frame(2, 99, mark=6))
    late = (frame(3, 70, mark=5), frame(4, 80, mark=7))
    assert walked(stack, 6, *late) == words(frame(3, 10, mark=5), frame(3, 11, mark=5), late[1])


def test_a_walk_that_resumes_keeps_the_frames_before_it():
    stack = sampled(3, frame(0, 10, mark=5), frame(3, 20, mark=6))
    late = walked(stack, 7, frame(5, 70, mark=6), first=2)
    assert late == words(frame(0, 10, mark=5), frame(5, 20, mark=6))


@pytest.mark.parametrize(("live", "word"), [(True, 10), (False, 70)], ids=["running", "asleep"])
def test_of_two_late_walks_the_first_counts_unless_the_memory_has_stood_still(live, word):
    stack = sampled(1)
    walked(stack, 3, frame(1, 10, mark=5), live=live)
    assert walked(stack, 5, frame(2, 70, mark=5), live=live) == words(frame(2, word, mark=5))


def test_a_frame_whose_place_was_a_guess_is_left_out_if_no_walk_confirms_it():
    stack = sampled(2, frame(0, 10, mark=5), frame(2, 20, mark=6), frame(2, 30))
    assert walked(stack, 6) == words(frame(0, 10, mark=5), frame(2, 30))


def test_a_walk_after_the_process_has_gone_takes_nothing_away():
    stack, frames = sampled(1), (frame(0, 10, mark=5), frame(1, 20, mark=6))
    walked(stack, 3, *frames, flags=with_stop(0, Stop.TABLE_NOT_READY))
    assert walked(stack, 1, flags=with_stop(0, Stop.UNCERTAIN_CALLER)) == words(*frames)
