"""A stack is complete if it ends where its thread or fiber began, and only then."""

import ctypes.util
import platform
import re
import shutil
import sys

import pytest

from benchmarks.programs import SOURCES, compile_c
from fleetprof_agent.unwind.stops import Stop
from tests.support import not_emulated
from tests.support.engine import names, tally
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.unwinding import SampledNode
from tools import host
from tools.golang import build_go

pytestmark = [
    pytest.mark.bpf,
    pytest.mark.shares,
    pytest.mark.timeout(600),
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"),
]

LIBRARY = r"\S+( \S+)*"
START = r"main \S+ \S+ _start"
SIGNALS = rf"on_second_signal {LIBRARY} on_signal {LIBRARY} take_signal main {LIBRARY}"
# A build and its arguments, and every caller that `leaf` must have.
WHOLE = {
    "fiber": ("glibc fiber", r"serve in_fiber \S+"),
    "static-fiber": ("static fiber", "serve in_fiber __start_context"),
    "bare-fiber": ("glibc bare-fiber", "serve in_bare_fiber"),
    "signals": ("glibc signals", f"serve {SIGNALS}"),
    "musl-signals": ("musl signals", f"serve {SIGNALS}"),
}
STOPPED = {
    "stray-zero": ("stray_zero", Stop.UNREADABLE_STACK),
    "null-chain": ("null_chain", Stop.NO_UNWIND_INFO),
    "skipping": ("without_frame", Stop.UNCERTAIN_CALLER),
}
# With frame pointers alone, and no symbols but the dynamic ones.
BY_POINTERS = {
    f"{build}-{shape}": shape != "callback"
    for build in ("glibc", "static", "musl", "muslstatic")
    for shape in ("main", "thread", "callback")
} | {"glibc-fiber": True}


def built(folder, *flags):
    return {
        "glibc": compile_c("entries.c", folder / "glibc", *flags),
        "static": compile_c("entries.c", folder / "static", "-static", *flags),
        "musl": compile_c("entries.c", folder / "musl", *flags, compiler="musl-gcc"),
        "muslstatic": compile_c(
            "entries.c", folder / "both", "-static", *flags, compiler="musl-gcc"
        ),
    }


@pytest.fixture(scope="module")
def node():
    with SampledNode() as running:
        yield running


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return built(tmp_path_factory.mktemp("entries"))


@pytest.fixture(scope="module")
def by_tables(node, builds):
    program = builds["glibc"]
    commands = {
        name: [builds[command.split()[0]], command.split()[1]]
        for name, (command, _) in WHOLE.items()
    }
    commands |= {name: [program, name] for name in (*STOPPED, "stub")}
    return node.sample(commands, 300, at_once=10)


@pytest.fixture(scope="module")
def by_pointers(node, tmp_path_factory):
    builds = built(tmp_path_factory.mktemp("pointers"), "-fno-omit-frame-pointer", "-s")
    commands = {name: [builds[name.split("-")[0]], name.split("-")[1]] for name in BY_POINTERS}
    return node.sample(commands, 200, at_once=13, mode="FramePointer")


def chains(sampled, leaf=".*"):
    """With the markers. They have at least most of the samples."""
    found = tally(sampled.counts, lambda stack: " ".join(names(stack)))
    found = {chain: count for chain, count in found.items() if re.match(leaf, chain)}
    assert sum(found.values()) > sampled.counts.total() / 2, found
    return found


def share(sampled, pattern):
    found = chains(sampled)
    return sum(n for chain, n in found.items() if re.search(pattern, chain)) / sum(found.values())


@pytest.mark.parametrize("name", WHOLE)
def test_a_fiber_or_a_signal_is_followed_to_its_entry(by_tables, name):
    assert by_tables[name].complete_share >= 0.99, str(by_tables[name])
    for chain in chains(by_tables[name], "leaf "):
        assert re.fullmatch(f"leaf {WHOLE[name][1]}", chain)
        assert "[incomplete]" not in chain


@pytest.mark.parametrize("name", STOPPED)
def test_a_stray_zero_or_a_skipped_caller_is_never_complete(by_tables, name):
    sampled, (last, stop) = by_tables[name], STOPPED[name]
    assert set(chains(sampled, "leaf ")) == {f"leaf serve {last} [incomplete]"}
    assert sampled.stops[stop] > sampled.counts.total() / 2, str(sampled)


def test_generated_code_without_a_frame_keeps_its_caller(by_tables):
    whole = [each for each in chains(by_tables["stub"], r"\[anon") if "[incomplete]" not in each]
    # The stub begins at the eleventh byte of a page.
    in_stub = [each for each in whole if re.match(r"\S+0(0[b-f]|1.) ", each)]
    assert in_stub
    assert all(re.fullmatch(rf"\S+ \[anon\S+ call_generated {START}", each) for each in in_stub)


def test_the_program_that_a_thread_execs_has_stacks_from_its_own_start(node, builds):
    command = [builds["glibc"], "thread-exec", builds["static"], "main"]
    sampled = node.sample({"exec": command}, 400, process="static")["exec"]
    assert sampled.complete_share >= 0.99, str(sampled)
    for chain in chains(sampled, "leaf "):
        assert re.fullmatch(rf"leaf (serve {START}|\[incomplete\])", chain)


@pytest.mark.parametrize("name", BY_POINTERS)
def test_frame_pointers_are_complete_only_at_the_librarys_call(by_pointers, name):
    incomplete = share(by_pointers[name], r"\[incomplete\]")
    assert incomplete < 0.1 if BY_POINTERS[name] else incomplete > 0.9, str(by_pointers[name])


@not_emulated.TOO_LONG
def test_frame_pointers_are_complete_in_a_goroutine(node, tmp_path):
    program = build_go(SOURCES / "gopher.go", tmp_path / "gopher")
    sampled = node.sample({"go": [program]}, 300, mode="FramePointer")["go"]
    assert share(sampled, r"runtime\.goexit\S*$") > 0.5
    assert not share(sampled, r"\S runtime\.goexit(\.abi0)? \[incomplete")


@not_emulated.TOO_LONG
def test_a_fiber_of_boost_is_complete_even_as_it_switches(node, tmp_path):
    if not shutil.which("g++") or not ctypes.util.find_library("boost_context"):
        pytest.skip("g++ or libboost-context-dev is not installed")
    program = tmp_path / "boost"
    host.run(["g++", "-O2", "-o", program, SOURCES / "boost_fiber.cpp", "-lboost_context"])
    sampled = node.sample({"boost": [program, "20"]}, 1000)["boost"]
    assert sampled.complete_share >= 0.99, str(sampled)
    assert share(sampled, "^leaf .* make_fcontext$") > 0.02
    assert share(sampled, "^jump_fcontext .*(make_fcontext|_start)$") > 0.02


@not_emulated.TOO_LONG
def test_a_greenlet_is_complete_at_its_bootstrap(node):
    pytest.importorskip("gevent")
    sampled = node.sample({"gevent": [sys.executable, SOURCES / "greenlets.py"]}, 2000)["gevent"]
    assert sampled.complete_share >= 0.99, str(sampled)
    serving = {each for each in chains(sampled) if " serve " in each and "[incomplete]" not in each}
    assert serving
    assert all(each.endswith("UserGreenlet::inner_bootstrap") for each in serving), serving
