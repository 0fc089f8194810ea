"""Real Node.js under the real engine. V8's own stack traces say what each frame must be."""

import contextlib
import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from fleetprof_agent.runtimes.v8 import builds
from fleetprof_agent.worker.disk import DiskCache
from tests.support import not_emulated
from tests.support.engine import names
from tests.support.nodes import VERSIONS, Program
from tests.support.unwinding import SampledNode, unwinding
from tools import host
from tools.languages import find_node
from tools.shops.quality import is_complete, lacks_a_name, share, where, worst

pytestmark = [pytest.mark.bpf, pytest.mark.shares, not_emulated.TOO_LONG, pytest.mark.timeout(400)]
JAVASCRIPT = "javascript"


@pytest.fixture(scope="module")
def sampler():
    with SampledNode(disk_cache=DiskCache(host.cache_folder() / "tables")) as running:
        yield running


@pytest.fixture(scope="module", params=VERSIONS)
def node(request):
    return find_node(request.param)


@contextlib.contextmanager
def sampling(sampler, node, script, *flags, **settings):
    """Gives the program, and a function that waits for so many of its samples."""
    name = f"node-{os.urandom(4).hex()}"
    with contextlib.ExitStack() as exits:
        program = Program(sampler.workloads, exits, name, node, script, *flags)
        sampler.engine.apply(**{name: unwinding(hz=1999, cgroups=[program.cgroup], **settings)})
        exits.callback(sampler.engine.apply, **{name: None})
        program.policy = name
        yield program, lambda count: sampler.wait(name, count).counts


def sample_cases(sampler, node, *flags, count=2000, **settings):
    with sampling(sampler, node, "cases.js", *flags, **settings) as (program, wait):
        lines = [line for line in program.output.splitlines() if line.startswith("[")]
        return wait(count), [json.loads(line) for line in lines]


@pytest.fixture(scope="module")
def cases(sampler, node):
    return sample_cases(sampler, node)


def callers_of_spin(stack):
    frames = [each for each in stack.frames if each.kind == JAVASCRIPT and "wasm" not in each.name]
    at = next((at for at, each in enumerate(frames) if each.name == "spin"), len(frames))
    return frames[at + 1 :]


def places(frames):
    return tuple((each.file, each.line) for each in frames)


def expected_places(traces):
    """Each with the names that V8 gives, where it gives any."""
    return {
        tuple((file.removeprefix("file://"), line) for _, file, line in trace): [
            name and re.sub(r"<\w+_initializer>", "<class fields>", name) for name, _, _ in trace
        ]
        for trace in traces
    }


def assert_as_v8_has_them(counts, traces):
    expected = expected_places(traces)

    def is_wrong(stack):
        frames = callers_of_spin(stack)
        theirs = expected.get(places(frames))
        return not theirs or any(
            it not in (None, ours.name) for ours, it in zip(frames, theirs, strict=True)
        )

    spinning = where(counts, callers_of_spin)
    assert spinning.total() >= 0.5 * counts.total()
    assert share(spinning, is_wrong) <= 0.002, worst(spinning, is_wrong)
    assert share(counts, is_complete) >= 0.995, worst(counts, lambda s: not is_complete(s))


def test_every_frame_has_the_name_file_and_line_of_v8s_own_trace(cases):
    assert_as_v8_has_them(*cases)


def test_every_case_is_seen(cases):
    counts, traces = cases
    seen = {places(callers_of_spin(stack))[:2] for stack in counts}
    wanted = {each[:2] for each in expected_places(traces)}
    assert len(wanted) >= 18 and wanted - seen == set()


def test_a_function_without_a_name_is_called_by_its_module(cases):
    found = {each.name for stack in cases[0] for each in callers_of_spin(stack)}
    assert {"<anonymous cases.js>", "routes.inferred"} <= found


def test_builtins_regular_expressions_and_webassembly_lie_between(cases):
    paths = {" ".join(names(stack)) for stack in cases[0] if is_complete(stack)}
    for wanted in (
        r"<callback of map in cases.js> Builtins_ArrayMap routes.inferred",
        r"<regexp> (\S+ )*Builtins_RegExpPrototypeTest\w* patterns",
        r"spin fromWasm (\S+ )*\[anon\]\S+ (\S+ )*cases run",
    ):
        assert any(re.search(wanted, path) for path in paths), wanted


def test_the_interpreters_time_is_its_functions_own(cases):
    found = {name for stack in cases[0] for name in names(stack)}
    assert [it for it in found if re.search(r"^Builtins_(\w+Handler|InterpreterEntryTr)", it)] == []


def test_frame_pointers_alone_give_the_same_frames(sampler, node):
    counts, traces = sample_cases(sampler, node, count=1000, mode="FramePointer")
    spinning, expected = where(counts, callers_of_spin), expected_places(traces)
    assert share(spinning, lambda stack: places(callers_of_spin(stack)) in expected) >= 0.99


def test_a_perf_map_changes_no_name(sampler, node):
    flags = ("--perf-basic-prof", "--interpreted-frames-native-stack")
    with sampling(sampler, node, "cases.js", *flags) as (program, wait):
        try:
            lines = [line for line in program.output.splitlines() if line.startswith("[")]
            assert_as_v8_has_them(wait(1000), map(json.loads, lines))
        finally:
            Path(f"/tmp/perf-{program.pid}.map").unlink()


def test_builtins_are_named_where_v8_has_copied_them_to_anonymous_memory(sampler, node, tmp_path):
    """As on an overlay filesystem. V8 does the same if it can't open its own file."""
    if "libnode" in host.run(["ldd", node]).stdout:
        pytest.skip("its builtins are near enough as they are")
    copy, starter = shutil.copy(node, tmp_path), tmp_path / "deleted"
    starter.write_text(f'#!/bin/sh\nexec 9<{copy}\nrm {copy}\nexec /proc/self/fd/9 "$@"\n')
    starter.chmod(0o755)
    counts, traces = sample_cases(sampler, starter, count=1000, mode="FramePointer")
    spinning, expected = where(counts, callers_of_spin), expected_places(traces)
    assert share(spinning, lambda stack: places(callers_of_spin(stack)) in expected) >= 0.99
    assert any("Builtins_ArrayMap" in names(stack) for stack in counts)


def test_each_worker_thread_is_read_though_it_starts_later(sampler, node):
    def workers(counts):
        found = (name for stack in counts for name in names(stack, JAVASCRIPT))
        return {name for name in found if re.fullmatch(r"worker\d+", name)}

    with sampling(sampler, node, "workers.js") as (program, wait):
        sampler.engine.wait(lambda: len(workers(wait(300))) == 10, "ten workers")
        counts = wait(1000)
        os.kill(program.pid, signal.SIGUSR2)
        sampler.engine.wait(lambda: "worker10" in workers(wait(1)), "another worker")
    unnamed = where(counts, lambda stack: lacks_a_name(stack, JAVASCRIPT))
    assert unnamed.total() <= 0.01 * counts.total(), worst(unnamed, bool)
    assert share(counts, is_complete) >= 0.99, str(sampler.sampled(program.policy))


@pytest.mark.parametrize("flags", [(), ("--compact-on-every-full-gc",)], ids=["freed", "moved"])
def test_no_function_takes_the_name_of_one_that_had_its_memory(sampler, node, flags):
    with sampling(sampler, node, "reuse.js", *flags) as (_, wait):
        counts = wait(2500)

    def numbers(stack):
        found = (re.fullmatch(r"(?:inner|outer)(\d)", each.name) for each in stack.frames)
        files = (re.fullmatch(r"/made/(\d).js", each.file) for each in stack.frames)
        return {int(each[1]) for each in (*found, *files) if each}

    def is_read_from(stack, function):
        outer = " ".join(names(stack)).partition(f" {function} ")[2]
        return outer and "[javascript]" not in outer

    def is_wrong(stack):
        return numbers(stack) != {names(stack).count("rung")}

    named = where(counts, lambda stack: numbers(stack) and is_read_from(stack, "host"))
    assert not where(named, is_wrong), worst(named, is_wrong)
    # Each lives for 15 ms, so on a busy machine many are gone before the agent's turn.
    assert len({number for stack in named for number in numbers(stack)}) >= 5


@pytest.mark.slow
def test_an_unknown_version_says_so_and_has_native_frames(node, monkeypatch):
    """Injected fault: the agent knows no version."""
    monkeypatch.setattr(builds, "LAYOUTS", {})
    version = host.run([node, "-p", "process.versions.v8"]).stdout.split(".")
    with (
        SampledNode(disk_cache=DiskCache(host.cache_folder() / "tables")) as sampler,
        sampling(sampler, node, "cases.js") as (program, wait),
    ):
        counts = wait(300)
        said = f"it runs V8 {version[0]}.{version[1]}. They need Node.js 20, 22, 24 or 26"
        sampler.engine.wait(lambda: said in str(sampler.engine.report(program.policy)), "status")
    assert not any(names(stack, JAVASCRIPT) for stack in counts)
    assert share(counts, is_complete) >= 0.9
