"""Names, lines and places, from what BPF would send."""

import random

import pytest

from fleetprof.profiles.model import INCOMPLETE, Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.registry import merge
from fleetprof_agent.runtimes.ruby.builds import Build
from fleetprof_agent.runtimes.ruby.functions import RUBY, Functions, name_of
from fleetprof_agent.runtimes.ruby.lines import line_at
from fleetprof_agent.runtimes.ruby.placement import loops_in, place

BUILD = Build(*[None] * len(Build._fields))._replace(loop_entry=range(1, 2), loop_core=range(2, 3))
OWN = {"exec": 1, "core": 2, "yield": 3, "send": 3}


@pytest.mark.parametrize(
    ("label", "owner", "method", "flags", "name"),
    [
        ("total", "Shop::Cart", "", 0, "Shop::Cart#total"),
        ("open", "Shop", "", shared.RUBY_SINGLETON, "Shop.open"),
        ("block (3 levels) in total", "Cart", "", 0, "block (3 levels) in Cart#total"),
        ("ensure in rescue in block in total", "Cart", "", 0, "block in Cart#total"),
        ("", "Array", "<<", 0, "Array#<<"),
        ("<=>", "Cart", "", 0, "Cart#<=>"),
        ("block in <class:Cart>", "", "", 0, "block in <class:Cart>"),
        ("<compiled>", "Cart", "", 0, "<compiled>"),
        ("block in <class:Cart>", "Cart", "made", shared.RUBY_DEFINED_BY_IT, "Cart#made"),
        ("block (2 levels) in <class:Cart>", "Cart", "made", 0, "block in Cart#made"),
        ("total", "#<Module:0x00007f0123456789>::Cart", "", 0, "total"),
        ("total", "", "", shared.RUBY_SINGLETON, "total"),
    ],
)
def test_a_function_is_named_as_ruby_writes_it(label, owner, method, flags, name):
    assert name_of(label, owner, method, flags) == name


def test_tables_that_were_cut_short_give_no_line():
    ranks, entries = (
        (1 | 2 << 7 | 3 << 14).to_bytes(8, "little"),
        bytes([7, *[0] * 11, 9, *[0] * 11]),
    )
    assert [line_at(ranks, entries, each) for each in (0, 1, 2, 9, 54, 10**6)] == [7, 9, 0, 0, 0, 0]


def test_any_record_gives_a_frame():
    chance, functions = random.Random(3), Functions()
    least = len(bytes(shared.ruby_function()))
    for number in range(1, 500):
        assert functions.add_record(number, chance.randbytes(least + chance.randrange(300))) > 0
        ((frame,),) = functions.frames(None, [(number, chance.getrandbits(32))])
        assert frame.kind == RUBY and frame.line >= 0 and frame.name.encode()


def native_frame(word):
    if word == "jit":
        return Frame(word, FrameKind.JIT, "[anon]")
    return Frame(word, binary="libruby" if word in OWN else "other", offset=OWN.get(word, 1))


@pytest.mark.parametrize(
    ("native", "ruby", "merged"),
    [
        ("core exec yield core exec main", "B! each A!", "B yield each A main"),
        ("jit send core exec main", "B A!", "B A main"),
        # The block has been pushed, and its loop has not started.
        ("yield core exec yield core exec main", "C! each B! A!", "yield C each B yield A main"),
        # It has been popped, and its loop has not returned.
        ("core exec yield core exec main", "each A!", "exec yield each A main"),
        # An enumerator's fiber begins with a C function.
        ("core exec yield entry", "B! each", "B each yield entry"),
        ("yield entry", "each", "yield each entry"),
        ("jit engine core exec main", "run A!", "jit engine run A main"),
        ("core exec yield jit ?", "B! each A! top!", "B yield each A top [incomplete]"),
    ],
)
def test_runs_take_the_places_of_their_loops(native, ruby, merged):
    """Leaf first. `!` marks a frame that C called, and `?` a native walk that stopped."""
    frames = [native_frame(each) for each in native.removesuffix(" ?").split()]
    marker = INCOMPLETE if native.endswith("?") else None
    chain = [[Frame(each.rstrip("!"), RUBY)] for each in ruby.split()]
    flags = [shared.RUNTIME_CALLED_FROM_C * each.endswith("!") for each in ruby.split()]
    flags[-1] |= shared.RUNTIME_OUTERMOST
    placed = place(list(loops_in(frames, "libruby", BUILD)), frames, not marker, chain, flags)
    assert " ".join(each.name for each in merge(frames, marker, [placed])) == merged
