"""bpf/runtimes/ruby.c on recorded interpreters, whole and damaged. The truth is the script that
they were running, which each case has among its arguments."""

import platform
import random

import pytest

from fleetprof_agent.bpfload.layout import shared, unpacker
from fleetprof_agent.runtimes.ruby.functions import UNREAD, Functions
from fleetprof_agent.runtimes.ruby.layouts import LAYOUTS
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tools.recorded.case import load
from tools.recorded.replay import Policy, replay

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"
)

COMPILED = "ruby-3.4-yjit"
CASES = [*(f"ruby-{each}" for each in LAYOUTS), COMPILED]
FRAMES = [
    ("Kernel#sleep", "", 0),
    ("Shop::Cart#nap", "-e", 6),
    ("block in Shop::Cart#rest", "nap.rb", 1),
    ("Kernel#eval", "", 0),
    ("Shop::Cart#rest", "-e", 5),
    ("block in Shop::Cart#total", "-e", 4),
    ("Array#cycle", "", 0),
    ("Shop::Cart#total", "-e", 4),
    ("Shop.open", "-e", 2),
    ("<main>", "-e", 9),
]
IP, SP = 16, 19


def frames_of(tick):
    functions, header_bytes = Functions(), len(bytes(shared.runtime_record()))
    for record in tick.records:
        if record[0] == shared.RECORD_RUNTIME:
            functions.add_record(unpacker(shared.runtime_record)(record).id, record[header_bytes:])
    words = tick.stacks[0].runtime_words
    chain = functions.frames(None, list(zip(words[1::3], words[2::3], strict=True)))
    return [(each.name, each.file, each.line) for frames in chain for each in frames]


def flags_of(tick):
    return [each >> 32 for each in tick.stacks[0].runtime_words[2::3]]


def word(case, address):
    return int.from_bytes(case.read(address, 8), "little")


def set_word(case, address, value):
    case.write(address, value.to_bytes(8, "little"))


def context_of(case):
    ruby = case.runtimes["ruby"]["offsets"]
    block = word(case, word(case, case.thread_pointer + 8) + ruby["context_block"])
    return word(case, block + ruby["context_offset"])


def control_frame(case, index):
    return (
        word(case, context_of(case) + 16) + index * case.runtimes["ruby"]["offsets"]["frame_bytes"]
    )


def reads_of(case):
    """Those of Ruby's own memory, which come after the native walk's."""
    reads, read = [], case.read
    case.read = lambda at, size: reads.append((at, size)) or read(at, size)
    replay(case)
    del case.read
    return list(dict.fromkeys(reads[reads.index((case.thread_pointer + 8, 8)) :]))


def without(case, address):
    """As if its page were not in memory."""
    case.read = lambda at, size: None if at == address else type(case).read(case, at, size)
    return case


@pytest.mark.parametrize("mode", ["Auto", "FramePointer"])
@pytest.mark.parametrize("name", CASES)
def test_all_frames_are_read_however_far_the_native_walk_gets(name, mode):
    tick = replay(load(name), [Policy(mode)])
    assert frames_of(tick) == FRAMES
    assert flags_of(tick)[-1] == shared.RUNTIME_OUTERMOST | shared.RUNTIME_CALLED_FROM_C


@pytest.mark.parametrize("name", CASES)
def test_each_native_loop_has_one_frame_that_c_called(name):
    case = load(name)
    tick = replay(case)
    loops = [each for each in tick.stacks[0].user if case.name_of(each) == "rb_vm_exec"]
    assert sum(each & shared.RUNTIME_CALLED_FROM_C for each in flags_of(tick)) == len(loops) >= 3


def test_a_shallow_policy_gets_the_innermost_frames():
    tick = replay(load("ruby-3.4"), [Policy(depth=4)])
    assert frames_of(tick) == FRAMES[:4] and not flags_of(tick)[-1] & shared.RUNTIME_OUTERMOST


@pytest.mark.parametrize("name", ["ruby-3.1", "ruby-3.2", "ruby-4.0"])
def test_whichever_read_fails_no_frame_gets_a_wrong_name_or_line(name):
    case, spoilt = load(name), 0
    for address, _ in reads_of(case):
        tick = replay(without(case, address))
        frames = frames_of(tick)
        for frame, (function, file, line) in zip(frames, FRAMES, strict=False):
            assert frame in ((function, file, line), (function, file, 0), (UNREAD.name, "", 0))
        assert len(frames) in (0, len(FRAMES)) or flags_of(tick)[-1] & shared.RUNTIME_CALLER_LOST
        spoilt += frames != FRAMES
    assert spoilt >= 50


@pytest.mark.parametrize("name", CASES)
def test_a_forked_child_has_its_main_frame_without_the_pages_of_rubys_file(name):
    case = load(name)
    (literal,) = (at for at, size in reads_of(case) if case.read(at, size) == b"<main>")
    assert frames_of(replay(without(case, literal))) == FRAMES


def test_an_object_that_has_moved_leaves_only_its_own_frame_unnamed():
    case, moved = load("ruby-3.4"), 0x1E
    set_word(case, word(case, word(case, control_frame(case, 0) + 32) - 16), moved)
    assert frames_of(replay(case)) == [(UNREAD.name, "", 0), *FRAMES[1:]]


def test_a_frame_that_is_not_one_ends_the_chain_and_says_so():
    case = load("ruby-3.4")
    set_word(case, control_frame(case, 2) + 32, 8)
    tick = replay(case)
    assert frames_of(tick) == FRAMES[:2] and flags_of(tick)[-1] & shared.RUNTIME_CALLER_LOST


def test_a_block_that_is_its_own_parent_ends():
    case = load("ruby-3.4")
    env = word(case, control_frame(case, 5) + 32)
    set_word(case, env - 8, env | 1)
    assert frames_of(replay(case))[5:] == [("block in total", "-e", 4), *FRAMES[6:]]


@pytest.mark.parametrize("by", [-8, 8, 1 << 40], ids=["askew", "askew-too", "outside"])
def test_frames_that_do_not_fit_their_stack_are_not_read(by):
    case = load("ruby-3.4")
    set_word(case, context_of(case) + 16, control_frame(case, 0) + by)
    assert not replay(case).stacks[0].runtime_words


def test_the_frames_of_another_fiber_are_not_taken():
    """Its tags are on another native stack."""
    case = load("ruby-3.4")
    set_word(case, context_of(case) + 24, case.registers[SP] - (1 << 20))
    assert not replay(case).stacks[0].runtime_words


@pytest.mark.parametrize("pushed", range(12))
def test_compiled_code_is_left_however_much_it_has_pushed(pushed):
    """The thread is put into its innermost compiled frame: in the prologue, or with more saved."""
    case = load(COMPILED)
    whole = replay(case).stacks[0].user
    at = next(i for i, each in enumerate(whole) if case.name_of(each) == "rb_f_sleep") + 1
    slots = range(case.registers[SP], case.start_stack, 8)
    slot = next(each for each in slots if word(case, each) == whole[at + 1])
    for below in range(1, pushed + 1):
        # A saved register may point into the VM's code too.
        set_word(case, slot - 8 * below, whole[at + 1] - 1)
    case.registers[IP], case.registers[SP] = whole[at], slot - 8 * pushed
    (stack,) = replay(case).stacks
    assert stack.user == whole[at:] and stack.reached_null


@pytest.mark.parametrize("rounds", [15, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_random_damage_gives_frames_of_bounded_size(name, rounds):
    case, chance = load(name), random.Random(name)
    memory, reads, outcomes = case.memory, reads_of(case), set()
    words = [
        at + 8 * i for at, size in reads for i in range(min(size // 8, 20)) if case.read(at, size)
    ]
    for _ in range(rounds):
        case.memory = dict(memory)
        for address in chance.sample(words, 12):
            near = word(case, address) ^ 1 << chance.randrange(64)
            values = [0, (1 << 64) - 1, near, address, word(case, chance.choice(words))]
            set_word(case, address, chance.choice(values))
        frames = frames_of(replay(case))
        assert all(len(function) < 600 and len(file) < 300 for function, file, _ in frames)
        outcomes.add(tuple(frames))
    assert len(outcomes) > rounds / 5
