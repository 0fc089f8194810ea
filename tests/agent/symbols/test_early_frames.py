from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.symbols import early_frames
from fleetprof_agent.symbols.early_frames import EarlyFrames
from tests.support.waiting import wait_for


def test_each_profile_is_told_once_of_a_frame_whose_table_had_been_evicted(
    app, start, binaries, symbolizer, frame_at
):
    puppet = start(app)
    image, address = read_process(puppet.pid, binaries), puppet.address("subject")
    named = frame_at(image, address)
    binaries.discard(image.mapping_at(address).binary.identity)
    for profile in "ab":
        [early] = frames = symbolizer.name(image, [], [address + 4], False, True)[:1]
        assert (early.is_named, early.untagged.build_id) == (False, named.build_id)
        assert symbolizer.early.note(profile, frames)
        assert not symbolizer.early.late_names(profile)
    wait_for(symbolizer.prepare([(image, [], [address + 1])]).advance, 120)
    told = {(early.tag, early.offset): named._replace(offset=named.offset + 4)}
    assert [symbolizer.early.late_names(each) for each in "abac"] == [told, told, {}, {}]


def test_one_profile_leaves_room_for_others_and_none_waits_for_ever(monkeypatch):
    monkeypatch.setattr(early_frames, "MAX_FRAMES", 40)
    early, has_table = EarlyFrames(), False

    def frame_at(offset):
        frame = Frame("f", FrameKind.NATIVE, "/app", offset=offset)
        return frame if has_table else early.tagged(frame, 1, frame_at)

    for profile in ("greedy", "next", "old"):
        monkeypatch.setattr(early_frames, "MAX_WAIT_S", -1 if profile == "old" else 1e6)
        early.note(profile, [frame_at(offset) for offset in range(100)])
        early.late_names(profile)
    has_table = True
    assert [len(early.late_names(each)) for each in ("greedy", "next", "old")] == [20, 10, 0]
