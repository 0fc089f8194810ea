"""A runtime that is one BPF file, linked in while the kernel samples, beside CPython."""

import dataclasses
import platform
import re
import subprocess
import time
from pathlib import Path

import pytest

from benchmarks.programs import compile_c
from benchmarks.sampler import bare_sampler
from fleetprof_agent.bpfload import programs
from fleetprof_agent.collectors.stacks import RawStack, unpack_header
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.unwind.ranges import AdoptedKey
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.sampling import ON_CPU, plan_of, slot_for
from tests.support.waiting import wait_for

pytestmark = [
    pytest.mark.bpf,
    pytest.mark.shares,
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"),
]

LEVELS, TAG = 25, 7
SOURCE = Path(__file__).with_name("jitted_runtime.c")


def test_the_walk_changes_hands_more_often_than_tail_calls_would_allow(tmp_path, monkeypatch):
    argv = [compile_c("jitted.c", tmp_path / "jitted"), str(LEVELS)]
    with bare_sampler() as sampler, subprocess.Popen(argv) as process:
        plan = plan_of(p=dataclasses.replace(slot_for(process.pid, 97), unwind="Auto"))

        def stacks():
            time.sleep(0.05)
            return sampler.swap(plan).policies["p"][ON_CPU].counts

        def generated():
            maps = Path(f"/proc/{process.pid}/maps").read_text()
            return re.search(r"^(\w+)-(\w+) rwxp", maps, re.MULTILINE)

        try:
            sampler.swap(plan)
            code = [int(each, 16) for each in wait_for(generated).groups()]
            header = unpack_header(next(iter(wait_for(stacks)))._record)
            key = ProcessKey(header.pid, header.start_ns, header.exec_count, header.start_stack)
            monkeypatch.setattr(
                programs, "runtime_sources", lambda *_: ("unwind/handover.c", SOURCE)
            )
            sampler._code_ranges.load(TAG, "jitted", [])
            assert sampler._code_ranges.claim(AdoptedKey.of_process(key), TAG, [tuple(code)])
            whole = wait_for(
                lambda: [each for each in map(RawStack.decode, stacks()) if each.reached_null]
            )
        finally:
            process.kill()
    words = whole[0].runtime_words
    heads = [(head & 0xFFFF, head >> 32) for head in words[::3]]
    assert heads == [(TAG, at) for at in range(1, 2 * LEVELS, 2)]
    assert words[1::3] == list(range(1, LEVELS + 1))
    assert len(whole[0].user) > 2 * LEVELS
