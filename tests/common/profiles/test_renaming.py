"""One name for a frame, and never another binary's."""

import io
from collections import Counter

import pytest

from fleetprof.profiles.labels import Pod, process_labels
from fleetprof.profiles.model import Frame, FrameKind, Profile, Stack
from fleetprof.profiles.packed import writer
from fleetprof.profiles.packed.reader import decode_packed
from fleetprof.profiles.pprof import decode, encode
from fleetprof.profiles.renaming import named_once
from tests.support.profiles import interval, stack, streamed

LIBC = "/lib/libc.so.6"
CALL_MAIN = Frame("__libc_start_call_main", FrameKind.NATIVE, LIBC, "93ac61", 0x27249)
BY_ADDRESS = CALL_MAIN._replace(name="libc.so.6+0x27249")
BY_START = CALL_MAIN._replace(name="libc.so.6+0x271d0", offset=0x271E0, size=0xB0)


def leaves(*stacks):
    """What each is called, once they have been put together from an interval each."""
    intervals = named_once([interval(at, {each: 1}) for at, each in enumerate(stacks)])
    return [next(iter(each.counts)).frames[0] for each in intervals]


def names(*frames):
    return [each.name for each in leaves(*map(stack, frames))]


def test_a_frame_that_is_called_by_its_functions_start_has_no_name():
    assert not BY_START.is_named and not BY_ADDRESS.is_named and not BY_START.function.is_named
    assert CALL_MAIN._replace(name="operator+0x1").is_named


def test_a_name_goes_to_every_frame_of_its_function_and_offsets_stay():
    elsewhere = BY_ADDRESS._replace(name="libc.so.6+0x27200", offset=0x27200)
    frames = BY_START, elsewhere, BY_ADDRESS, CALL_MAIN
    assert leaves(*map(stack, frames)) == [
        CALL_MAIN._replace(offset=each.offset) for each in frames
    ]


def test_a_start_goes_to_the_addresses_within_its_function():
    past = BY_ADDRESS._replace(name="libc.so.6+0x27280", offset=0x27280)
    assert names(BY_ADDRESS, past, BY_START) == [BY_START.name, past.name, BY_START.name]


@pytest.mark.parametrize(
    "other",
    [{"build_id": "0ther"}, {"binary": "/opt/libc.so.6"}, {"offset": 0x27280}, {"line": 7}],
    ids=str,
)
def test_no_name_comes_from_another_file_function_or_inlined_call(other):
    assert names(BY_START, CALL_MAIN._replace(**other))[0] == BY_START.name


def test_a_path_alone_lends_nothing():
    frames = BY_ADDRESS._replace(build_id=""), CALL_MAIN._replace(build_id=""), CALL_MAIN
    assert names(*frames)[0] == BY_ADDRESS.name


def test_a_function_with_two_names_in_it_takes_neither():
    second = CALL_MAIN._replace(name="second", offset=0x27260)
    assert names(BY_START, CALL_MAIN, second) == [BY_START.name, CALL_MAIN.name, "second"]


def test_what_one_namespace_claims_names_nothing_of_another():
    def of(namespace, frame):
        return Stack((frame,), process_labels("app", 1, Pod(namespace, "pod")))

    forged = CALL_MAIN._replace(name="FORGERY")
    found = leaves(of("shop", BY_ADDRESS), of("evil", forged), of("evil", BY_ADDRESS))
    assert [each.name for each in found] == [BY_ADDRESS.name, "FORGERY", "FORGERY"]


def early_and_late():
    """Two files had one path. Only the first was ever read."""
    first, second = (BY_ADDRESS._replace(build_id="").tagged(tag) for tag in ("a-1", "a-2"))
    late = streamed(1, {stack(CALL_MAIN): [(3, 7)]})
    late.late_names = {("a-1", 0x27249): CALL_MAIN}
    return [streamed(0, {stack(first): [(1, 7)], stack(second): [(2, 7)]}), late]


def test_a_late_name_is_for_the_frames_with_its_tag_alone():
    stored = decode_packed(writer.encode(Profile("p", "n", early_and_late())), "file")
    assert stored.intervals == early_and_late()
    never = stack(BY_ADDRESS._replace(build_id=""))
    early, _ = named_once(stored.intervals)
    assert early.timeline == {stack(CALL_MAIN): [(1, 7)], never: [(2, 7)]}


def test_pprof_has_neither_tags_nor_late_names():
    kernel = Frame("[kernel]", FrameKind.KERNEL, "[kernel]")
    intervals = early_and_late()
    intervals.append(interval(2, {stack(kernel._replace(offset=5).tagged("a-3")): 1}))
    read = decode(io.BytesIO(encode(Profile("p", "n", intervals))), "file").intervals
    assert read[0].counts == Counter({stack(BY_ADDRESS._replace(build_id="")): 2})
    assert (read[1].late_names, read[2].counts) == ({}, {stack(kernel): 1})
