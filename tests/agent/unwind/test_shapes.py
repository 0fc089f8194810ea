"""C programs with no frame pointers come out with exactly the callers that their source gives."""

import platform
import re
from collections import Counter

import pytest

from benchmarks.programs import compile_c
from fleetprof_agent.unwind.stops import Stop
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.unwinding import SampledNode

pytestmark = [
    pytest.mark.bpf,
    pytest.mark.shares,
    pytest.mark.timeout(600),
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"),
]

# A shape's arguments, its commonest chain, and any others that its source allows beside the ends
# of that one. Patterns, in which `*` is some frames of a library.
SORT = ("sort 100", "leaf compare * sort_numbers main *")
SIGNAL = (
    "signal",
    "leaf on_signal * interrupted take_signal main *",
    "trapping take_signal main *",
)
THREADS = ("threads 3000000", "leaf in_thread *", "* start_thread_and_wait main *")
WHOLE = {
    "glibc-sort": SORT,
    "glibc-deep": ("deep 500", f"leaf {'descend ' * 500}main *"),
    "glibc-signal": SIGNAL,
    "glibc-clock": ("clock", "* read_clock main *"),
    "glibc-kernel": ("kernel", "* read_zeroes main *"),
    "glibc-plt": ("plt", "* call_library main *"),
    "glibc-realigned": ("realigned", "leaf realigned main *"),
    "glibc-threads": THREADS,
    "glibc-clones": ("threads 1", "* start_thread_and_wait main *", "leaf in_thread *"),
    "glibc-generated": ("generated", "leaf * call_generated main *"),
    "glibc-chained": ("chained", "leaf undescribed_with_chain main *"),
    "static-sort": SORT,
    "static-signal": SIGNAL,
    "musl-sort": SORT,
    "musl-signal": SIGNAL,
    "musl-threads": THREADS,
    "muslstatic-sort": SORT,
    "muslstatic-clock": ("clock", "* read_clock main *"),
}
STOPPED = {
    "undescribed": ("undescribed", Stop.NO_UNWIND_INFO),
    "unsupported": ("unsupported", Stop.UNSUPPORTED_RULE),
    "unreadable": ("unreadable", Stop.UNREADABLE_STACK),
    "unknown": ("unknown_caller", Stop.UNKNOWN_CODE),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameless")
    builds = {
        "glibc": compile_c("frameless.c", folder / "glibc"),
        "static": compile_c("frameless.c", folder / "static", "-static"),
        "musl": compile_c("frameless.c", folder / "musl", compiler="musl-gcc"),
        "muslstatic": compile_c("frameless.c", folder / "both", "-static", compiler="musl-gcc"),
    }
    commands = {
        name: [builds[name.partition("-")[0]], *shape[0].split()] for name, shape in WHOLE.items()
    }
    commands |= {name: [builds["glibc"], name] for name in STOPPED}
    with SampledNode() as node:
        return node.sample(commands, 400, at_once=11, hz=1999)


@pytest.mark.parametrize("name", WHOLE)
def test_stacks_are_complete_and_have_the_callers_that_the_source_gives(results, name):
    sampled, expected = results[name], WHOLE[name][1:]
    assert sampled.complete_share >= 0.99, str(sampled)
    assert sampled.chains[expected[0]] > 0.2 * sampled.counts.total(), sampled.chains
    # Before its loop, `main` makes a few system calls of its own.
    for chain in sampled.chains - Counter({"* main *": 2}):
        whole = chain.removesuffix(" [incomplete]")
        if chain == whole:
            assert any(f" {each}".endswith(f" {chain}") for each in expected), chain
        else:
            assert any(f" {whole} " in f" {each} " for each in expected), chain


def test_samples_fell_in_the_plt_and_the_vdso(results):
    in_plt = [s for s in results["glibc-plt"].counts if re.search("plt", s.frames[0].name)]
    in_vdso = [s for s in results["glibc-clock"].counts if s.frames[0].binary == "[vdso]"]
    assert in_plt
    assert in_vdso


@pytest.mark.parametrize("name", STOPPED)
def test_an_unwind_that_cannot_go_on_says_why_and_invents_no_caller(results, name):
    sampled, (last, stop) = results[name], STOPPED[name]
    assert sampled.stops[stop] > 0.95 * sampled.counts.total() > 0, str(sampled)
    assert sampled.chains[f"leaf {last} [incomplete]"] > 0.95 * sampled.counts.total()
    for chain in sampled.chains.keys() - {"*"}:  # That one is the program's start.
        assert chain.removeprefix("leaf ") in (f"{last} [incomplete]", f"{last} main *", "main *")
