"""Code on hugetlbfs, which takes a pool of huge pages for the whole machine."""

import platform
from pathlib import Path

import pytest

from benchmarks.programs import compile_c
from tests.support.engine import names, tally
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.settings import changed
from tests.support.unwinding import SampledNode, unwinding

pytestmark = [
    pytest.mark.bpf,
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"),
]


def test_a_copy_of_the_code_in_huge_pages_is_the_program(tmp_path):
    aligned = ("-no-pie", "-Wl,-z,max-page-size=0x200000")
    program = compile_c("moved_code.c", tmp_path / "moved", *aligned)
    with changed("/proc/sys/vm/nr_hugepages", 2), SampledNode() as node:
        maps = Path(f"/proc/{node.start('app', program, 'hugetlb').pid}/maps")
        node.engine.wait(lambda: "00600000-00800000 r-xp 00000000" in maps.read_text())
        node.engine.apply(huge=unwinding(all=True))
        sampled = node.wait("huge", 100)
    assert sampled.complete_share >= 0.98, str(sampled)
    in_leaf = tally(sampled.counts, lambda stack: names(stack)[:3] == ["leaf", "serve", "main"])
    assert in_leaf[True] >= 0.9 * sampled.counts.total(), str(sampled)
