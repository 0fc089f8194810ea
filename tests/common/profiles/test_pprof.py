import gzip
import io
import os
import random
import stat
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings

from fleetprof.errors import BadInputError
from fleetprof.profiles import pprof_pb2, pprof_reader
from fleetprof.profiles.labels import Labels
from fleetprof.profiles.model import Frame, Profile
from fleetprof.profiles.pprof import decode, encode, read_profile, write_profile
from tests.support.profiles import MAIN, PRICE, START_NS, checkout, interval, stack, streamed
from tests.support.random_profiles import profiles

FIXTURE = Path(__file__).with_name("fixtures") / "version-1.pprof"

TIMED = {stack(MAIN): [(START_NS + 5, 7), (START_NS + 9, 8)], stack(PRICE): [(START_NS + 6, 7)]}


def read(content):
    return decode(io.BytesIO(content), "the.file")


def timed():
    return Profile("p", "n", [interval(0, {stack(MAIN): 4}), streamed(1, TIMED)])


def edited(edit, profile=checkout):
    message = pprof_pb2.Profile.FromString(gzip.decompress(encode(profile())))
    edit(message)
    return gzip.compress(message.SerializeToString(), mtime=0)


def with_header(old, new):
    def edit(message):
        message.strings[message.comments[0]] = message.strings[message.comments[0]].replace(
            old, new
        )

    return edited(edit)


def wire_fields(content):
    """Protobuf's wire format, read without our .proto: values by field number."""
    stream, fields = io.BytesIO(content), {}
    while stream.tell() < len(content):
        number, kind = divmod(varint(stream), 8)
        value = varint(stream)
        fields.setdefault(number, []).append(stream.read(value) if kind == 2 else value)
    return fields


def varint(stream):
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte - 128 + 128 * varint(stream)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(profiles)
def test_a_profile_reads_back_equal(profile):
    assert read(encode(profile)) == profile


def test_a_version_1_file_still_opens():
    assert read_profile(FIXTURE) == replace(checkout(), exact_offsets=False)


def test_the_fields_are_where_pprof_expects_them():
    profile = Profile("p", "n", [interval(0, {stack(MAIN): 3}, frequency_hz=100)])
    top = wire_fields(gzip.decompress(encode(profile)))
    text = [string.decode() for string in top[6]]
    sample, mapping, location, function = (wire_fields(top[number][0]) for number in (2, 3, 4, 5))
    units = [(text[kind[1][0]], text[kind[2][0]]) for kind in map(wire_fields, top[1] + top[11])]
    assert text[0] == ""
    assert units == [("samples", "count"), ("cpu", "nanoseconds"), ("cpu", "nanoseconds")]
    assert (top[9], top[10], top[12]) == ([START_NS], [10**10], [10**7])
    values = io.BytesIO(sample[2][0])
    assert (varint(values), varint(values)) == (3, 3 * 10**7)
    labels = {text[label[1][0]]: label for label in map(wire_fields, sample[3])}
    assert (text[labels["process"][2][0]], labels["pid"][3]) == ("shop", [4242])
    assert (list(sample[1][0]), location[2], location[3]) == (location[1], mapping[1], [0x1100])
    assert wire_fields(location[4][0])[1] == function[1]
    assert text[function[2][0]] == "main"
    assert (text[mapping[5][0]], text[mapping[6][0]]) == ("/usr/bin/shop", "c0ffee")


def test_timestamps_change_nothing_in_the_fields_that_pprof_reads():
    plain = timed()
    plain.intervals[1].timeline.clear()
    with_times, without = (wire_fields(gzip.decompress(encode(each))) for each in (timed(), plain))
    assert {number: value for number, value in with_times.items() if number < 1000} == without
    assert read(encode(timed())) == timed() != plain
    assert decode(io.BytesIO(encode(timed())), "the.file", timestamps=False) == plain


def test_timestamps_stay_with_their_stack_in_whatever_order_they_are_given():
    profile = timed()
    profile.intervals[1].timeline = dict(reversed(TIMED.items()))
    assert read(encode(profile)).intervals[1].timeline == TIMED


def test_a_timeline_that_disagrees_with_the_counts_is_not_written():
    profile = timed()
    profile.intervals[1].timeline[stack(MAIN)].pop()
    with pytest.raises(ValueError, match="one entry for each of its samples"):
        encode(profile)


def test_ids_and_lengths_of_three_bytes_read_back_equal():
    deep = stack(*(Frame(f"f{n}", binary=f"b{n % 200}", offset=n**3) for n in range(17_000)))
    profile = Profile("p", "n", [interval(0, {deep: 1})])
    assert read(encode(profile)) == profile


def test_a_name_that_is_not_unicode_is_written_as_valid_text():
    profile = Profile("p", "n", [interval(0, {stack(Frame(os.fsdecode(b"a\xff"))): 1})])
    assert read(encode(profile)).intervals[0].counts == Counter({stack(Frame("a\\udcff")): 1})


def test_a_file_is_private_and_may_have_the_longest_name(tmp_path):
    path = tmp_path / ("n" * 255)
    path.write_text("older")
    write_profile(checkout(), path)
    assert read_profile(path) == checkout()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_write_names_the_file_and_leaves_nothing(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(IsADirectoryError, match="taken"):
        write_profile(checkout(), tmp_path / "taken")
    assert os.listdir(tmp_path) == ["taken"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (b"main;price 3\n", "expected gzipped pprof"),
        (gzip.compress(b"some other text", mtime=0), "holds no pprof data"),
        (encode(checkout()) * 2, "can't be concatenated"),
        (encode(checkout())[:-8] + bytes(8), "compressed data is corrupt"),
        (edited(lambda m: m.ClearField("comments")), "not written by fleetprof"),
        (edited(lambda m: m.samples.pop()), "whose ledger records 900"),
        (edited(lambda m: m.locations.pop()), "entries that it lacks"),
        (edited(lambda m: m.samples.pop(), timed), "timestamps don't match"),
        (edited(lambda m: m.timelines.add(interval=2), timed), "two sets of timestamps"),
        (edited(lambda m: m.timelines.add(interval=3), timed), "entries that it lacks"),
        (with_header(b'"version":2', b'"version":4'), "version 4.*Upgrade fleetprof"),
        (with_header(b'"frequencyHz":19', b'"frequencyHz":0'), "frequencyHz .* out of range"),
        (with_header(b'"mapFull":60', b'"mapFull":-60'), "mapFull .* out of range"),
        (with_header(b'"mapFull":60,', b""), "header is malformed"),
        (with_header(b'"checkout"', b"[" * 100_000), "header is malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_clear_message(content, complaint):
    with pytest.raises(BadInputError, match=f"^the.file .*{complaint}"):
        read(content)


def test_a_key_added_by_a_later_release_is_ignored():
    assert read(with_header(b'"node"', b'"zone":"a","node"')) == checkout()


def test_a_file_cut_off_anywhere_says_so():
    content = encode(checkout())
    for length in range(2, len(content)):
        with pytest.raises(BadInputError, match="cut off"):
            read(content[:length])


def test_a_decompression_bomb_is_refused_near_its_start():
    deflater = zlib.compressobj(9, wbits=31)
    head = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    megabyte = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    stream = io.BytesIO(head + megabyte * 10_000)
    with pytest.raises(BadInputError, match="200-fold"):
        decode(stream, "bomb")
    assert stream.tell() < 20_000


def test_a_file_over_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(pprof_reader, "MAX_BYTES", 1 << 20)
    with pytest.raises(BadInputError, match="limit of 1 MB"):
        read(gzip.compress(random.Random(1).randbytes(2 << 20), 1))


def test_very_deep_recursion_is_not_taken_for_a_bomb(monkeypatch):
    monkeypatch.setattr(pprof_reader, "_RATIO_FROM_BYTES", 0)
    counts = {stack(*[MAIN] * 512, pid=pid): 1 for pid in range(2000)}
    profile = Profile("p", "n", [interval(0, counts)])
    assert read(encode(profile)) == profile


@pytest.mark.parametrize("profile", [checkout, timed])
def test_random_damage_is_read_or_refused_but_never_crashes(profile):
    content, generator, refused = gzip.decompress(encode(profile())), random.Random(3), 0
    for _ in range(3000):
        damaged = bytearray(content)
        damaged[generator.randrange(len(damaged))] = generator.randrange(256)
        try:
            read(gzip.compress(damaged, 1))
        except BadInputError:
            refused += 1
    assert 0 < refused < 3000


def test_a_later_releases_kind_of_frame_and_label_are_read_and_written_again():
    def edit(message):
        at = message.comments[0]
        message.strings[at] = message.strings[at].replace(b'"kernel"', b'"ruby"')
        message.strings.extend([b"route", b"/cart"])
        for sample in message.samples:
            sample.labels.add(key=len(message.strings) - 2, text=len(message.strings) - 1)

    stacks = read(encode(read(edited(edit)))).intervals[0].counts
    assert {each.labels.without("process", "pid") for each in stacks} == {Labels.of(route="/cart")}
    assert [each.frames[0].name for each in stacks if each.frames[0].kind == "ruby"] == ["vfs_read"]


@pytest.mark.parametrize("change", [(b'"version":2', b'"version":4'), (b"OnCPU", b"Memory")])
def test_a_later_releases_file_is_not_called_damaged(change):
    with pytest.raises(BadInputError, match="Upgrade fleetprof") as refusal:
        read(with_header(*change))
    assert refusal.type is not BadInputError
