"""bpf/runtimes/php.c, compiled for this machine, on a sleeping PHP whose memory is then damaged."""

import copy
import os
import platform
import random
import subprocess
from pathlib import Path

import pytest

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED
from fleetprof_agent.bpfload.layout import shared, unpacker
from fleetprof_agent.process.stat import read_stat
from fleetprof_agent.runtimes.interface import RawFrames
from fleetprof_agent.runtimes.php.functions import Functions
from fleetprof_agent.runtimes.php.placement import place
from fleetprof_agent.runtimes.php.runtime import process_entry
from fleetprof_agent.runtimes.registry import merge
from tests.agent.runtimes.php.test_builds import build_in, php
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.waiting import wait_for
from tools.recorded.case import Case
from tools.recorded.live import LiveCase
from tools.recorded.replay import Policy, replay

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}PHP frames"
)

SCRIPT = """
class Cart { function rest() { echo "ready\n"; sleep(600); } }
function inner() { yield (new Cart)->rest(); }
function outer() { yield from inner(); }
foreach (outer() as $each);
"""
WHOLE = ["sleep", "Cart::rest", "inner", "outer", "{main}"]
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
_IP, _SP, _REGISTERS = 16, 19, 21
_NO_CODE = 4096


@pytest.fixture(scope="module")
def recorded():
    """What one tick read of it, and the places and sizes of those reads."""
    program = php().program
    with subprocess.Popen([*php().command(), "-r", SCRIPT], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            folder = Path(f"/proc/{process.pid}")
            wait_for(lambda: ") S " in (folder / "stat").read_text())
            first = next(it for it in (folder / "maps").open() if str(program) in it)
            entry = process_entry(
                build_in(program.read_bytes()), int(first.split("-")[0], 16), None
            )
            start_stack = read_stat(process.pid).start_stack
            registers = [0] * _REGISTERS
            registers[_IP], registers[_SP] = _NO_CODE, start_stack - 4096
            case = LiveCase({}, registers, 0, start_stack, [], {})
            offsets = {name: getattr(entry, name) for name, _ in entry._fields_}
            about = {"ranges": [], "map": "php_processes", "struct": "php_process"}
            case.runtimes["php"] = about | {"offsets": offsets}
            reads, read = [], case.read
            case.read = lambda at, size: reads.append((at, size)) or read(at, size)
            with (folder / "mem").open("rb") as case.process_memory:
                replay(case, [Policy("FramePointer")])
        finally:
            process.kill()
    kept = Case({}, registers, 0, start_stack, [], {}, runtimes=case.runtimes, memory=case.memory)
    return kept, [(at, size) for at, size in reads if size and kept.read(at, size)]


@pytest.fixture
def case(recorded):
    return fresh(recorded)


def fresh(recorded):
    case = copy.copy(recorded[0])
    case.memory = dict(case.memory)
    return case


def layout_of(case):
    return case.runtimes["php"]["offsets"]["layout"]


def links(case):
    """From the leaf. The fourth is the placeholder for `outer`."""
    at = case.runtimes["php"]["offsets"]["globals"] + layout_of(case).globals_frame
    while frame := word_at(case, at):
        yield frame
        at = frame + shared.PHP_FRAME_PREVIOUS


def frames_of(case, depth=512):
    tick = replay(case, [Policy("FramePointer", depth)])
    functions, header_bytes = Functions(), len(bytes(shared.runtime_record()))
    for record in tick.records:
        if record[0] == shared.RECORD_RUNTIME:
            functions.add_record(unpacker(shared.runtime_record)(record).id, record[header_bytes:])
    if not (words := tick.stacks[0].runtime_words):
        return []
    raw = RawFrames([0] * (len(words) // 3), list(zip(words[1::3], words[2::3], strict=True)))
    return [each.name for each in merge([], None, [place(functions, None, [], False, raw)])]


def word_at(case, address):
    return int.from_bytes(case.read(address, 8), "little")


def put(case, address, word):
    case.write(address, word.to_bytes(8, "little"))


def test_the_chain_is_whole_however_far_the_native_walk_gets(case):
    assert frames_of(case) == WHOLE
    assert frames_of(case, depth=2) == [*WHOLE[:2], TRUNCATED.name]


def test_a_thread_on_another_stack_has_no_frames(case):
    case.registers = [*case.registers]
    case.registers[_SP] -= 1 << 30
    assert frames_of(case) == []


def test_a_chain_that_goes_round_ends_and_says_so(case):
    first, second, *_ = links(case)
    put(case, second + shared.PHP_FRAME_PREVIOUS, first)
    assert frames_of(case) == [*(WHOLE[:2] * 256)[: shared.MAX_RUNTIME_FRAMES], TRUNCATED.name]


@pytest.mark.parametrize("damage", ["previous", "function", "type"])
def test_a_frame_that_is_not_one_ends_the_chain_and_says_so(case, damage):
    _, second, third, *_ = links(case)
    places = {
        "previous": second + shared.PHP_FRAME_PREVIOUS,
        "function": third + shared.PHP_FRAME_FUNCTION,
        "type": word_at(case, third + shared.PHP_FRAME_FUNCTION) + shared.PHP_FUNCTION_TYPE,
    }
    put(case, places[damage], 0x77)
    assert frames_of(case) == [*WHOLE[:2], INCOMPLETE.name]


@pytest.mark.parametrize("member", ["name", "class", "file"])
def test_a_function_with_a_name_that_is_not_in_memory_has_none(case, member):
    offsets = {"name": 8, "class": 16, "file": layout_of(case).function_file}
    function = word_at(case, [*links(case)][1] + shared.PHP_FRAME_FUNCTION)
    put(case, function + offsets[member], 0x7700)
    assert frames_of(case) == ["sleep", "[php]", *WHOLE[2:]]


def test_any_damage_gives_a_bounded_stack_of_text(recorded):
    chance, outcomes = random.Random(14), set()
    frames = [(at, 8 * shared.PHP_FRAME_WORDS) for at in links(recorded[0])]
    reads = recorded[1] + frames * 3
    for _ in range(ROUNDS):
        case = fresh(recorded)
        for at, size in chance.sample(reads, chance.randrange(1, 4)):
            word = chance.choice(
                [0, (1 << 64) - 1, chance.getrandbits(64), chance.choice(reads)[0]]
            )
            put(case, at + chance.randrange(size) & ~7, word)
        names = frames_of(case, depth=32)
        assert len(names) <= 33 and all(0 < len(name.encode()) < 4096 for name in names)
        outcomes.add(tuple(names))
    assert len(outcomes) > 5
