"""Real Rubies, stripped and in containers, through the real engine.

The truth is the workloads' own comments, and the backtraces that Ruby itself gives.
"""

import functools
import json
import re
import shutil
import time
from itertools import groupby
from pathlib import Path

import pytest

from fleetprof_agent.runtimes.ruby.functions import RUBY
from tests.support import not_emulated
from tests.support.containers import APP
from tests.support.engine import counts_of, names, tally
from tests.support.languages import TIMEOUT_S, let_work, watched
from tests.support.waiting import wait_for
from tools.languages import SYSTEM
from tools.shops.builds import ALL, Build
from tools.shops.quality import quality_of, share, where, worst

pytestmark = [pytest.mark.bpf, pytest.mark.shares, not_emulated.TOO_LONG, pytest.mark.timeout(400)]

SHAPES, CHURN = (Path(__file__).with_name(each) for each in ("shapes.rb", "churn.rb"))
NAMES = {
    number: stated[1]
    for number, line in enumerate(SHAPES.read_text().splitlines(), 1)
    if (stated := re.search(r" # as (.*)", line))
}
RUBIES = [each for each in ALL if each.language == "ruby"]
USUAL, COMPILED = Build("ruby"), Build("ruby", SYSTEM, "yjit")


def case(build, flags=(), arguments=(), *, in_ci=False):
    name = "-".join([str(build), *(each.strip("-") for each in (*flags, *arguments))])
    return pytest.param((build, flags, arguments), id=name, marks=[] if in_ci else pytest.mark.slow)


def sample(script, build, flags=(), arguments=(), seconds=2.5):
    """What it printed, and its samples from when the kernel had all that it needs."""
    with watched() as (node, container):
        shutil.copy(script, container.folder)
        command = [build.program, *build.flags, *flags, APP / script.name, *arguments]
        container.start(command, stripped=build.machine)
        wait_for(lambda: "ready" in container.output, TIMEOUT_S, "the workload")
        profile = node.engine.profiles["shop"]
        node.engine.wait(lambda: any(names(each, RUBY) for each in counts_of(profile)), "frames")
        since_ns = time.time_ns()
        node.engine.wait(lambda: counts_of(profile, since_ns), "a new interval")
        let_work(container, seconds)
        printed = container.output
        container.kill()
        node.engine.stop()
        return printed, counts_of(profile, since_ns)


@pytest.fixture(
    scope="module",
    params=[
        *(case(each, in_ci=each == USUAL) for each in RUBIES),
        *(case(each, (), ["fork"], in_ci=each == COMPILED) for each in RUBIES if each.flags),
        case(Build("ruby", "3.4"), (), ["enable"]),
        case(Build("ruby", "3.4"), ["--yjit-perf"]),
        case(Build("ruby", "4.0"), ["--zjit"]),
    ],
)
def shapes(request):
    return sample(SHAPES, *request.param)


@pytest.fixture
def counts(shapes):
    return shapes[1]


@pytest.fixture
def spinning(counts):
    return where(counts, lambda stack: "Object#spin" in names(stack))


def callers(stack):
    """Those in the workload's own file."""
    own = [each for each in stack.frames if each.file == str(APP / SHAPES.name)]
    return own[1:]


def without_repeats(lines):
    return tuple(line for line, _ in groupby(lines))


def follow_each_other(stack, *wanted):
    seen = iter(names(stack))
    return all(name in seen for name in wanted)


def test_stacks_are_complete_and_named(counts):
    quality = quality_of(counts, RUBY)
    assert quality.samples >= 1000
    assert quality.complete >= 0.99, worst(counts, lambda s: "[incomplete]" in names(s))
    assert quality.named >= 0.999, worst(counts, lambda s: "[ruby]" in names(s))
    # Other threads also start and end, when they have no Ruby frames.
    main = where(counts, lambda stack: "ruby_run_node" in names(stack))
    assert share(main, lambda s: "<main>" in names(s)) >= 0.995, worst(
        main, lambda s: not callers(s)
    )


def test_each_kind_of_frame_has_the_name_that_its_comment_gives(spinning):
    seen = {(each.line, each.name) for stack in spinning for each in callers(stack)}
    assert {each for each in seen if each[0] in NAMES} == set(NAMES.items())


def test_callers_and_lines_are_those_of_rubys_own_backtraces(shapes, spinning):
    theirs = {without_repeats(each) for each in json.loads(shapes[0].splitlines()[-2])}
    ours = {without_repeats(each.line for each in callers(stack)) for stack in spinning}
    assert ours == theirs


def test_lines_are_right_far_into_a_long_method(spinning):
    lines = {each.line for stack in spinning for each in stack.frames if each.file == "long.rb"}
    assert lines == {9, 300, 590}


def test_a_c_function_is_followed_by_its_native_frames_and_then_by_its_block(spinning):
    inner, outer = "block (2 levels) in Shop::Cart#nested", "block in Shop::Cart#nested"
    wanted = (inner, "rb_hash_foreach", "Hash#each_pair", outer, "rb_yield", "Array#cycle")
    nested = where(spinning, lambda stack: inner in names(stack))
    assert nested and share(nested, lambda s: follow_each_other(s, *wanted)) >= 0.9, worst(
        nested, bool
    )


def test_the_interpreters_own_loop_is_replaced(spinning):
    def is_bare(stack):
        return names(stack)[0] == "Object#spin"

    assert share(spinning, is_bare) >= 0.5, worst(spinning, lambda stack: not is_bare(stack))
    assert share(spinning, lambda stack: "rb_vm_exec" in names(stack)) == 0


def test_a_fiber_has_its_own_frames_and_not_those_of_what_resumed_it(spinning):
    fibers = where(spinning, lambda stack: "Object#in_fiber" in names(stack))
    assert fibers and not where(fibers, lambda stack: "Object#all_ways" in names(stack))
    assert quality_of(fibers, RUBY).complete >= 0.9, worst(fibers, bool)


def test_a_thread_keeps_its_frames_while_it_has_released_the_gvl(counts):
    released = where(counts, lambda stack: "deflate" in names(stack))
    wanted = ("deflate", "rb_nogvl", "Zlib::Deflate.deflate", "Object#without_gvl", "<main>")
    assert released and share(released, lambda s: follow_each_other(s, *wanted)) >= 0.9


@pytest.fixture(scope="module", params=[case(each, in_ci=each == USUAL) for each in RUBIES])
def churned(request):
    return sample(CHURN, *request.param, seconds=3)[1]


@functools.cache
def numbers_in(frame):
    return frozenset(
        re.findall(r"\d{4}", f"{frame.name} {frame.file}") if "script" in frame.file else ()
    )


def test_code_that_takes_the_place_of_other_code_never_gets_its_name(churned):
    def numbers(stack):
        return frozenset().union(*map(numbers_in, stack.frames))

    def is_wrong(stack):
        own = [each for each in stack.frames if numbers_in(each)]
        first = int(min(numbers(stack), default=0))
        return len(numbers(stack)) > 1 or any(not 0 <= each.line - first < 6 for each in own)

    assert len(set(map(numbers, churned))) >= 30
    assert not where(churned, is_wrong), worst(churned, is_wrong)
    # A name that outlived its code would be seen in many rounds.
    assert max(count for number, count in tally(churned, numbers).items() if number) <= 30


def test_frames_are_named_while_the_collector_moves_them(churned):
    compacting = where(churned, lambda stack: "GC.compact" in names(stack))
    assert compacting.total() >= 100
    quality = quality_of(churned, RUBY)
    assert quality.complete >= 0.99, worst(churned, lambda s: "[incomplete]" in names(s))
    assert quality.named >= 0.99, worst(churned, lambda s: "[ruby]" in names(s))
