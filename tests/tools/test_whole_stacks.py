"""The benchmark's judge of stacks, on one that glibc has unwound, whole and with parts cut out."""

import platform
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.whole.binaries import own_frames
from benchmarks.whole.judge import Shape, judge
from fleetprof.profiles.model import INCOMPLETE, Frame, FrameKind
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}it decodes x86-64"
)


def verdict(frames, *calls):
    tally = judge({frames: 1}, Shape(calls))
    return "whole" if tally.whole else "false" if tally.falsely_complete else "incomplete"


@pytest.fixture(params=["first thread", "second thread"])
def frames(request):
    with ThreadPoolExecutor(1) as thread:
        return (
            own_frames() if request.param == "first thread" else thread.submit(own_frames).result()
        )


def test_a_stack_is_whole_only_with_its_root_and_no_marker(frames):
    assert verdict(frames) == "whole"
    assert verdict((*frames, INCOMPLETE)) == "incomplete"
    assert {verdict(frames[:end]) for end in range(len(frames))} == {"false"}


def test_a_missing_callee_of_a_direct_call_is_found(frames):
    cuts = [frames[:at] + frames[at + 1 :] for at in range(1, len(frames) - 1)]
    assert "false" in set(map(verdict, cuts))


def test_a_known_shape_must_have_no_gap(frames):
    inner, outer = (Frame(name, FrameKind.PYTHON) for name in ("inner", "outer"))
    assert verdict((inner, outer, *frames), "outer", "inner") == "whole"
    assert verdict((inner, *frames), "outer", "inner") == "false"


def test_dropped_samples_count_against_the_share(frames):
    tally = judge({frames: 3}, Shape(), dropped=1)
    assert (tally.whole, tally.total) == (3, 4)
