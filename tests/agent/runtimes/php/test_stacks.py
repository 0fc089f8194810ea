"""Each real PHP runs shapes.php in a container, with and without its JIT compiler."""

import json
import shutil
from pathlib import Path

import pytest

from fleetprof_agent.runtimes.php.functions import PHP
from tests.support import not_emulated
from tests.support.containers import APP, Container
from tests.support.engine import counts_of, names
from tests.support.unwinding import SampledNode, unwinding
from tests.support.waiting import wait_for
from tools import phps
from tools.languages import SYSTEM
from tools.shops.quality import is_complete, quality_of, share, where, worst

pytestmark = [pytest.mark.bpf, pytest.mark.shares, not_emulated.TOO_LONG, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
SAMPLES = 2000
_JIT = ("opcache.jit_buffer_size=16M", "opcache.file_update_protection=0")
MODES = {
    "plain": (),
    "tracing": (*_JIT, "opcache.jit=tracing"),
    "function": (*_JIT, "opcache.jit=function"),
}
RUNS = [
    pytest.param((build, mode), id=f"{build}-{mode}", marks=[pytest.mark.slow] * (build != SYSTEM))
    for build in phps.BUILDS
    for mode in MODES
    if build != "7.4" or mode == "plain"
]
ROOT = ["Shop\\shapes", "{main}"]
INTERNAL = ("usort", "array_map")
CALLERS = {
    "static": ["Shop\\Cart::create", *ROOT],
    "trait": ["Shop\\Cart::round", *ROOT],
    "closure": ["Shop\\Cart::{closure}", "Shop\\Cart::total", *ROOT],
    "callback": ["Shop\\Cart::{closure}", "usort", "Shop\\Cart::sort", *ROOT],
    "magic": ["Shop\\Cart::__call", *ROOT],
    "getter": ["Shop\\Cart::__get", *ROOT],
    "included": ["{main}", "Shop\\Cart::load", *ROOT],
    "destructor": ["Shop\\Cart::__destruct", *ROOT],
    "anonymous": ["class@anonymous::visit", *ROOT],
    "generator": ["Shop\\produce", "Shop\\relay", "Shop\\forward", "Shop\\consume", *ROOT],
    "eval": ["Shop\\evaluated", *ROOT],
    "recursion": [*["Shop\\descend"] * 101, *ROOT],
    "through C": [*["Shop\\bounce", "array_map"] * 20, "Shop\\bounce", *ROOT],
    "thrown": ["Shop\\fail", *ROOT],
    "fiber": ["Shop\\in_fiber"],
}


@pytest.fixture(scope="module")
def node():
    with SampledNode() as node:
        yield node


@pytest.fixture(scope="module", params=RUNS)
def run(request, node):
    """The mode, the samples of a process that ran before its policy, and PHP's own backtraces."""
    build, mode = request.param
    name = f"{build}-{mode}".replace(".", "-")
    container = Container(node.workloads, name, node)
    for script in ("shapes.php", "included.php"):
        shutil.copy(HERE / script, container.folder)
    container.start([*phps.find(build).command(*MODES[mode]), APP / "shapes.php"])
    printed = wait_for(lambda: container.output.endswith("\n") and container.output, 120)
    node.engine.apply(**{name: unwinding(cgroups=[container.cgroup])})
    node.wait(name, SAMPLES)
    container.kill()
    node.engine.apply(**{name: None})
    return mode, counts_of(node.engine.profiles[name]), json.loads(printed)


def php_frames(stack):
    return [frame for frame in stack.frames if frame.kind == PHP]


def spinning(counts):
    return where(counts, lambda stack: names(stack, PHP)[:1] == ["Shop\\spin"])


def line_of(text):
    lines = (HERE / "shapes.php").read_text().splitlines()
    return next(at for at, line in enumerate(lines, 1) if text in line)


def test_stacks_are_complete_and_named(run):
    _, counts, _ = run
    quality = quality_of(counts, PHP)
    assert quality.complete >= 0.995, worst(counts, lambda stack: not is_complete(stack))
    assert quality.named >= 0.999
    assert share(counts, php_frames) >= 0.995, worst(counts, lambda stack: not php_frames(stack))


def test_each_way_of_calling_has_the_names_and_lines_of_phps_own_backtrace(run):
    _, counts, lines = run
    seen = {
        tuple((frame.name, frame.line) for frame in php_frames(stack)[1:])
        for stack in spinning(counts)
    }
    wanted = set()
    for way, own in lines.items():
        # An internal function has no line.
        rest = iter(own)
        wanted.add(tuple((name, 0 if name in INTERNAL else next(rest)) for name in CALLERS[way]))
    assert seen == wanted


def test_files_have_no_line_in_their_names(run):
    files = {frame.file for stack in spinning(run[1]) for frame in php_frames(stack)}
    script = f"{APP}/shapes.php"
    assert files == {script, f"{APP}/included.php", f"{script} : eval()'d code", ""}


def test_the_innermost_frame_has_the_line_that_runs_unless_it_is_compiled(run):
    mode, counts, _ = run
    shares = {
        text: share(spinning(counts), lambda s, text=text: php_frames(s)[0].line == line_of(text))
        for text in ("the first loop", "the second loop", "function spin")
    }
    wanted = (0.75, 0.25, 0) if mode == "plain" else (0, 0, 1)
    assert tuple(shares.values()) == pytest.approx(wanted, abs=0.06)


def test_handlers_and_compiled_code_are_the_functions_own_time(run):
    stacks = spinning(run[1])

    def is_elsewhere(stack):
        return stack.frames[0].name != "Shop\\spin"

    assert share(stacks, is_elsewhere) <= 0.02, worst(stacks, is_elsewhere)
    assert share(run[1], lambda stack: "execute_ex" in names(stack)) <= 0.005


@pytest.mark.parametrize(
    ("callee", "between", "caller"),
    [
        ("Shop\\Cart::{closure}", "zend_insert_sort", "usort"),
        ("Shop\\Cart::__get", "zend_std_read_property", "Shop\\shapes"),
        ("Shop\\forward", "zend_generator_resume", "Shop\\consume"),
        ("[compiled regex]", "php_pcre_match_impl", "Shop\\search"),
    ],
)
def test_native_frames_lie_between_a_function_and_its_caller(run, callee, between, caller):
    stacks = where(run[1], lambda stack: {callee, caller} <= set(names(stack)))

    def lacks_it(stack):
        frames = names(stack)
        return between not in frames[frames.index(callee) : frames.index(caller)]

    assert stacks and share(stacks, lacks_it) <= 0.1, worst(stacks, lacks_it)
