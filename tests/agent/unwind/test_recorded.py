"""The BPF unwinders on recorded threads. The truth is gdb's, and each program's source."""

import platform
import random
import re
from pathlib import Path

import pytest

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.unwind.stops import Stop
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tools.recorded.case import load, names
from tools.recorded.replay import Policy, replay

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"
)

JITTED_RUNTIME = Path(__file__).with_name("jitted_runtime.c")
MODES = ("Auto", "Dwarf", "FramePointer")
LIBC_START = r"\S+ __libc_start_main _start"
# Where gdb is no guide. Each has the functions that its source gives, and why the walk stops.
BY_SOURCE = {
    "generated": (rf"leaf \? call_generated main {LIBC_START}", None),
    "chained": (rf"leaf undescribed_with_chain main {LIBC_START}", None),
    "musl-sort": (r"leaf compare( \S+)+ sort_numbers main( \S+)*", None),
    "fiber": (r"leaf serve in_fiber \S+", None),
    "stub": (rf"\? \? call_generated main {LIBC_START}", None),
    "stray-zero": ("leaf serve stray_zero", Stop.UNREADABLE_STACK),
    "skipping": ("leaf serve without_frame", Stop.UNCERTAIN_CALLER),
    "undescribed": ("leaf undescribed", Stop.NO_UNWIND_INFO),
    "unsupported": ("leaf unsupported", Stop.UNSUPPORTED_RULE),
    "unreadable": ("leaf unreadable", Stop.UNREADABLE_STACK),
    "unknown-caller": ("leaf unknown_caller", Stop.UNKNOWN_CODE),
    "ruby-3.4-yjit": (
        r"(\S+ )+rb_f_sleep \? rb_vm_exec rb_f_eval \? rb_vm_exec rb_yield rb_ary_cycle \? "
        rf"vm_exec_core rb_vm_exec rb_ec_exec_node ruby_run_node main {LIBC_START}",
        None,
    ),
    "jitted": (r"called_back \?", Stop.BROKEN_CHAIN),
}


def functions(case, stack):
    return " ".join(map(case.name_of, stack.user))


def runtime_frames(stack):
    """Each one's tag, the index of its native frame, and its first word."""
    heads, firsts = stack.runtime_words[::3], stack.runtime_words[1::3]
    return [(head & 0xFFFF, head >> 32, word) for head, word in zip(heads, firsts, strict=True)]


@pytest.mark.parametrize("name", [each for each in names() if each not in {*BY_SOURCE, "signal"}])
def test_tables_give_the_frames_that_gdb_does(name):
    case = load(name)
    (stack,) = replay(case).stacks
    assert stack.user == case.backtrace[:512]
    is_cut = len(case.backtrace) > 512
    assert (stack.truncated, stack.reached_null, stack.stop) == (is_cut, not is_cut, None)


def test_no_call_is_assumed_before_the_addresses_of_a_signal():
    """The agent takes one from each caller's address, so these two come with one added."""
    case = load("signal")
    (stack,) = replay(case).stacks
    assert re.match(
        r"leaf on_signal \S+ interrupted take_signal main",
        " ".join(map(case.name_of, case.backtrace)),
    )
    added = [ours - gdbs for ours, gdbs in zip(stack.user, case.backtrace, strict=True)]
    assert added == [0, 0, 1, 1, 0, 0, 0, 0, 0] and stack.reached_null


@pytest.mark.parametrize("name", BY_SOURCE)
def test_code_without_rows_gives_its_true_callers_or_says_why_not(name):
    case, (expected, stop) = load(name), BY_SOURCE[name]
    (stack,) = replay(case).stacks
    assert re.fullmatch(expected, functions(case, stack))
    assert (stack.stop, stack.reached_null) == (stop, stop is None)


def test_dwarf_makes_no_guess_even_beside_a_policy_that_does():
    case = load("chained")
    guessed, strict = replay(case, [Policy("Auto"), Policy("Dwarf")]).stacks
    assert guessed.reached_null
    assert functions(case, strict) == "leaf undescribed_with_chain"
    assert strict.stop is Stop.NO_UNWIND_INFO


def test_frame_pointers_give_the_frames_that_gdb_does():
    case = load("frame-pointers")
    (stack,) = replay(case, [Policy("FramePointer")]).stacks
    assert functions(case, stack).startswith(f"leaf {'descend ' * 20}main")
    assert stack.user == case.backtrace[: len(stack.user)]


@pytest.mark.parametrize("name", ["deep", "frame-pointers", "cpython-3.12"])
def test_policies_that_share_a_tick_each_get_what_they_would_alone(name):
    def seen(stack):
        return stack._replace(runtime_words=(stack.runtime_words[1::3], stack.runtime_words[2::3]))

    case = load(name)
    policies = [Policy(mode, depth) for depth in (3, 512, 8) for mode in MODES]
    alone = [seen(replay(case, [each]).stacks[0]) for each in policies]
    assert [seen(each) for each in replay(case, policies).stacks] == alone
    assert alone[0].user == case.backtrace[:3] and alone[0].truncated


def test_a_runtime_unwinds_its_own_frames_between_native_ones():
    case = load("jitted")
    case.runtimes["jitted"] = {"ranges": [each[:2] for each in case.mappings if not each[3]]}
    tick = replay(case, more_sources=[JITTED_RUNTIME])
    (stack,) = tick.stacks
    assert re.fullmatch(rf"(called_back \? ){{250}}main {LIBC_START}", functions(case, stack))
    assert runtime_frames(stack) == [(1, 2 * level - 1, level) for level in range(1, 251)]
    assert stack.reached_null and tick.tail_calls == 1


def test_a_runtime_is_given_only_the_addresses_that_it_owns():
    case = load("cpython-3.12")
    (alone,) = replay(case).stacks
    case.runtimes = {"jitted": {"ranges": [(4096, 8192)]}, **case.runtimes}
    (stack,) = replay(case, more_sources=[JITTED_RUNTIME]).stacks
    assert stack.user == alone.user
    assert runtime_frames(stack) == [(2, *rest) for _, *rest in runtime_frames(alone)] != []


def test_the_deepest_mixed_stack_takes_one_tail_call():
    """Of the kernel's 32, though it is walked twice. Functions may be 8 deep."""
    tick = replay(load("cpython-deep"), [Policy("Auto"), Policy("FramePointer")])
    assert (len(tick.stacks[0].user), len(runtime_frames(tick.stacks[0]))) == (512, 511)
    assert (tick.tail_calls, tick.call_depth) == (1, 7)


@pytest.mark.parametrize("name", ["signal", "stub", "skipping", "cpython-3.10", "cpython-3.13"])
def test_damaged_memory_gives_a_bounded_stack(name):
    chance = random.Random(name)
    for _ in range(50):
        case = load(name)
        chunks = [int(each) for each in case.memory]
        for _ in range(40):
            word = chance.choice([0, chance.getrandbits(64), chance.choice(chunks)])
            case.write(chance.choice(chunks) + 8 * chance.randrange(32), word.to_bytes(8, "little"))
        for stack in replay(case, [Policy(mode, 64) for mode in MODES]).stacks:
            assert 1 <= len(stack.user) <= 64 and len(runtime_frames(stack)) <= 64
            assert stack.truncated + stack.reached_null + bool(stack.stop) == 1


def test_each_kind_of_record_starts_with_a_tag_of_its_own():
    tags = [value for name, value in vars(shared).items() if name.startswith("RECORD_")]
    assert len(set(tags)) == len(tags) >= 6 and max(tags) < 256
    records = replay(load("cpython-3.12")).records
    assert {each[0] for each in records} == {shared.RECORD_STACK, shared.RECORD_RUNTIME}
