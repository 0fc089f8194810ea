"""Debian's servers and four other languages' programs come out whole, and as perf sees them."""

import functools
import platform
import re
import subprocess
from collections import Counter

import pytest

from benchmarks.programs import PROGRAMS, redis
from tests.support import not_emulated
from tests.support.engine import names, tally, user_names
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.unwinding import SampledNode, unwinding
from tools import host

pytestmark = [
    pytest.mark.bpf,
    pytest.mark.shares,
    pytest.mark.timeout(900),
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"),
]

VDSO = "[vdso]"
"""perf may fail to unwind from it, so the comparison leaves its samples out on both sides."""
NEEDS = {"redis": "redis-check-rdb", "cpp": "g++", "rust": "rustc", "node": "node", "java": "javac"}
# A function that nearly all of the program's work is done under.
ROOTS = {
    "redis": "aeMain",
    "nginx": "ngx_single_process_cycle",
    "python": "Py_BytesMain",
    "go": "runtime.goexit",
    "cpp": "main",
    "rust": "thread_start",
    "node": "uv_run",
    "java": "__libc_start_main|start_thread|libc.so",
}


@pytest.fixture(scope="module")
def sampled_node():
    with SampledNode() as running:
        yield running


@pytest.fixture(scope="module")
def sampled_program(sampled_node, tmp_path_factory):
    @functools.cache
    def sample(name):
        if not host.find_program(NEEDS.get(name, "sh")):
            pytest.skip(f"{NEEDS[name]} is not installed")
        program = PROGRAMS[name](tmp_path_factory.mktemp(name))
        return sampled_node.sample({name: program.argv}, 2000, program.process, hz=2999)[name]

    return sample


@pytest.mark.parametrize("name", ROOTS)
@not_emulated.TOO_LONG
def test_stacks_are_complete(sampled_program, name):
    sampled = sampled_program(name)
    assert sampled.complete_share >= 0.99, str(sampled)
    rooted = tally(
        sampled.counts, lambda stack: bool(re.search(ROOTS[name], " ".join(names(stack))))
    )
    assert rooted[True] > rooted[False]


def is_generated(frame):
    return frame.kind.is_source or frame.binary in ("[anon]", "[jit]")


@pytest.mark.parametrize("name", ["node", "java"])
@not_emulated.TOO_LONG
def test_generated_code_lies_between_native_frames(sampled_program, name):
    paths = {
        "".join("j" if is_generated(frame) else "n" for frame in stack.frames)
        for stack in sampled_program(name).counts
    }
    assert any(re.fullmatch("n+j+.*n{4}", path) for path in paths)


def shares(stacks):
    """Of each function, by itself and with what it calls. `stacks` are leaf first, with counts."""
    own, inclusive, total = Counter(), Counter(), sum(count for _, count in stacks)
    for functions, count in stacks:
        own[functions[0]] += count / total
        inclusive.update(dict.fromkeys(functions, count / total))
    return own, inclusive


def perf_stacks(data):
    script = ["perf", "script", "-i", data, "-F", "ip,sym,dso", "--no-inline"]
    text = host.run(["env", "DEBUGINFOD_URLS=", *script], timeout_s=600).stdout
    for sample in filter(str.strip, text.split("\n\n")):
        lines = [line.split(None, 1) for line in sample.strip().splitlines()]
        own = [place for address, place in lines if not address.startswith("ffff")]
        if own and not own[0].endswith(f"({VDSO})"):
            yield [place.rpartition(" (")[0] for place in own], 1


@pytest.mark.alone
@not_emulated.TOO_LONG
def test_the_ten_hottest_functions_agree_with_perf(sampled_node, tmp_path):
    if not host.find_program("perf") or not host.find_program(NEEDS["redis"]):
        pytest.skip("linux-perf or redis-tools is not installed")
    # perf stops and starts its timer at each context switch of the target, and finds more time
    # there than our timers do: up to 3 points with short batches. Long ones need few switches.
    program = redis(tmp_path, pipelined=1000)
    sampled_node.start("both", *program.argv)
    sampled_node.engine.apply(
        both=unwinding(hz=1999, cgroups=[sampled_node.workloads.path("both")])
    )
    (pid,) = {s.pid for s in sampled_node.wait("both", 10, process=program.process).counts}
    record = ["perf", "record", "-q", "-N", "-e", "cpu-clock", "-F", "1777", "--call-graph"]
    with subprocess.Popen([*record, "dwarf", "-p", str(pid), "-o", tmp_path / "data"]) as perf:
        try:
            sampled_node.engine.wait(
                lambda: any(each.stat().st_size > 1e5 for each in tmp_path.glob("data"))
            )
            before = sampled_node.sampled("both", program.process).counts
            sampled = sampled_node.wait("both", before.total() + 16000, process=program.process)
        finally:
            perf.terminate()
    sampled_node.end("both")

    meanwhile = (sampled.counts - before).items()
    ours = [(own, n) for s, n in meanwhile if (own := user_names(s)) and s.frames[0].binary != VDSO]
    theirs = list(perf_stacks(tmp_path / "data"))
    assert len(theirs) > 8000
    for found, expected in zip(shares(ours), shares(theirs), strict=True):
        # The two choose differently among the C library's aliases, all of which start so.
        hottest = [name for name, _ in expected.most_common() if not name.startswith(("[", "_"))]
        assert expected[hottest[0]] > 0.03
        for name in hottest[:10]:
            assert found[name] == pytest.approx(expected[name], abs=0.03), name
