"""A copy of a program's code, in the code's own place, is the program."""

import platform
import re
from pathlib import Path

import pytest

from benchmarks.programs import compile_c
from fleetprof_agent.process.binaries import ANONYMOUS, BinaryCache
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.process.moved_code import FilePart, Program
from tests.support.engine import names, tally
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.unwinding import SampledNode
from tests.support.waiting import wait_for
from tools import host

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"
)
LAYOUTS = {
    "pie": (),
    "fixed": ("-no-pie",),
    "static": ("-static",),
    "code-first": ("-Wl,-z,noseparate-code",),
    "aligned": ("-Wl,-z,max-page-size=0x200000",),
}


def moved(workloads, program, mode):
    """Its image, once its code is in anonymous memory."""
    pid = workloads.hold("app", program, mode).go().pid

    def has_moved():
        maps = Path(f"/proc/{pid}/maps").read_text()
        has_data = re.search(rf" rw-p .*{program}", maps)
        return re.search(r" r-xp 0+ 00:00 0 *$", maps, re.M) and not (mode == "packed" and has_data)

    wait_for(has_moved)
    return read_process(pid, BinaryCache())


@pytest.mark.root
@pytest.mark.parametrize("mode", ["all", "part"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_has_the_bytes_of_the_file_at_its_offset(workloads, tmp_path, layout, mode):
    program = compile_c("moved_code.c", tmp_path / "moved", *LAYOUTS[layout])
    image = moved(workloads, program, mode)
    assert not image.has_generated_code
    listed = host.run(["objdump", "--file-offsets", "--disassemble=leaf", program]).stdout
    offset = int(re.search(r"<leaf> \(File Offset: (\w+)\)", listed)[1], 16)
    binary = image.mappings[0].binary
    assert binary.path == program
    with open(f"/proc/{image.pid}/mem", "rb", buffering=0) as memory:
        memory.seek(image.address_of(binary, offset))
        assert memory.read(64) == Path(program).read_bytes()[offset : offset + 64]


@pytest.mark.parametrize(
    ("offset", "address", "data_offset", "data_address"),
    [
        (0x950, 0x1950, 0x2000, 0x4000),
        (0x950, 0x200950, 0x2000, 0x402000),
        (0x1000, 0x2000, 0x3000, 0x5000),
        (0x1000, 0x201000, 0x3000, 0x403000),
    ],
)
def test_the_layouts_of_lld(offset, address, data_offset, data_address):
    """With small and huge pages, and with code that begins within a page or at its start."""
    parts = [FilePart(0, 0x1000, 0, False), FilePart(data_address, 1 << 30, data_offset, True)]
    program = Program(range(address, address + 0x2100), range(data_address, 1 << 30), parts)
    start = address & -0x1000
    assert program.offset_of_copy(start, start + 0x3000, False) == offset & -0x1000
    assert program.offset_of_copy(start + 0x3000, start + 0x4000, False) is None
    assert program.offset_of_copy(start, 8 << 20, False) is None


@pytest.mark.root
def test_what_a_packer_puts_there_is_not_the_program(workloads, tmp_path):
    image = moved(workloads, compile_c("moved_code.c", tmp_path / "packed"), "packed")
    assert image.mappings[0].binary.raw_path == ANONYMOUS


@pytest.mark.bpf
@pytest.mark.shares
def test_its_stacks_are_named_and_complete_and_nobody_asks_for_a_perf_map(tmp_path):
    program, modes = compile_c("moved_code.c", tmp_path / "moved"), ("all", "part", "forks")
    with SampledNode() as node:
        results = node.sample({mode: [program, mode] for mode in modes}, 300)
    for sampled in results.values():
        assert sampled.complete_share >= 0.98, str(sampled)
        frames = {frame.binary for stack in sampled.counts for frame in stack.frames}
        assert "[anon]" not in frames
        in_leaf = tally(sampled.counts, lambda stack: names(stack)[:3] == ["leaf", "serve", "main"])
        assert in_leaf[True] > 0.3 * sampled.counts.total(), str(sampled)
