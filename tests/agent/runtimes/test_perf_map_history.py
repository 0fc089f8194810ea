"""A simulated compiler, whose memory is the truth, against what is made of its map."""

import contextlib
import io
import random
from typing import NamedTuple

import pytest

from fleetprof.profiles.model import Frame
from fleetprof_agent.runtimes.perfmap import parser
from fleetprof_agent.runtimes.perfmap.entries import NEVER, Entries
from fleetprof_agent.runtimes.perfmap.history import Doubt, Log
from fleetprof_agent.runtimes.perfmap.parser import read_map
from fleetprof_agent.symbols.generated import Sampled

ADDRESSES = 120


class Sizes(NamedTuple):
    """A map that was looked at after each line. A time is a number of lines."""

    sizes: list[int]

    def least_size_at(self, time):
        return self.sizes[time]

    most_size_at = least_size_at


def compile_randomly(generator, count):
    """The map, its size after each line, and the names by address then."""
    content, sizes, memories, pieces = b"", [0], [{}], []
    for number in range(count):
        start = generator.randrange(ADDRESSES)
        span, name = range(start, start + generator.randint(1, 20)), f"f{number % 25}"
        pieces = [each for each in pieces if not set(each[0]) & set(span)] + [(span, name)]
        content += b"0x%x %X %s\n" % (start, len(span), name.encode())
        sizes.append(len(content))
        memories.append({address: name for span, name in pieces for address in span})
    return content, sizes, memories


def read_in_steps(content, ends, horizon=0):
    log, seen, fingerprint = Log(), 0, 0
    for end in ends:
        reading = Entries(read_map(io.BytesIO(content[:end]), seen, fingerprint, seen, horizon))
        log, seen, fingerprint = log.plus(reading), reading.progress.position, reading.progress[2]
    return log


def names_during(log, sizes, since, until):
    verdict_on = log.judge(Sampled(since, until), Sizes(sizes))
    verdicts = {at: verdict_on(log.past_of(at, Frame)) for at in range(ADDRESSES + 20)}
    return {at: each.name for at, each in verdicts.items() if isinstance(each, Frame)}


@pytest.mark.parametrize("lack", ["nothing", "the distant past", "room"])
def test_a_name_is_that_of_all_the_code_that_was_there(lack, monkeypatch):
    monkeypatch.setattr(parser, "_BLOCK_BYTES", 64)
    if lack == "room":
        monkeypatch.setattr(parser, "MAX_ENTRIES", 4)
    generator, named = random.Random(14), 0
    for _ in range(60):
        content, sizes, memories = compile_randomly(generator, 40)
        ends = [*sorted(generator.sample(range(len(content)), 2)), len(content)]
        log = read_in_steps(content, ends, sizes[15] if lack == "the distant past" else 0)
        for _ in range(3):
            since, until = sorted(generator.choices(range(41), k=2))
            were_there = {}
            for memory in memories[since : until + 1]:
                for address, name in memory.items():
                    were_there.setdefault(address, set()).add(name)
            truth = {at: min(own) for at, own in were_there.items() if len(own) == 1}
            found = names_during(log, sizes, since, until)
            named += len(found)
            assert found == truth if lack == "nothing" else found.items() <= truth.items()
    assert named


def test_only_the_latest_entries_are_kept(monkeypatch):
    monkeypatch.setattr(parser, "MAX_ENTRIES", 10)
    content = b"".join(b"%x 1 f\n" % number for number in range(100))
    found = names_during(read_in_steps(content, [len(content)]), [len(content)], 0, 0)
    assert list(found) == list(range(90, 100))


def test_the_search_at_a_crowded_address_is_bounded():
    content = b"10 8 f\n" * 5000
    log = read_in_steps(content, [len(content)])
    assert log.judge(Sampled(), Sizes([len(content)]))(log.past_of(0x10, Frame)) is Doubt.REPLACED
    log = read_in_steps(content, [len(content)], horizon=NEVER)
    assert len(log.readings[0]) == 1


def test_corrupt_maps_and_tables_never_raise():
    generator = random.Random(5)
    for _ in range(300):
        content, _, _ = compile_randomly(generator, 10)
        junk = [b"\n", b" ", b"f" * 16, b"\0", b"-1", generator.randbytes(9), content[:40]]
        damaged = b"".join(generator.choices(junk, k=40))
        packed = bytearray(read_map(io.BytesIO(damaged), *[generator.randrange(1, 999)] * 4))
        assert Entries(bytes(packed)).progress.position == damaged.rfind(b"\n") + 1
        packed[generator.randrange(len(packed))] = generator.randrange(256)
        with contextlib.suppress(ValueError):
            Log((Entries(bytes(packed)),)).past_of(generator.randrange(ADDRESSES), Frame)
