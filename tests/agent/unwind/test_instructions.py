"""The unwinders at every instruction of real programs. The truth is the calls that those made."""

import ctypes
import io
import platform
import shutil
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.programs import compile_c
from fleetprof_agent.bpfload.layout import BPF_FOLDER
from fleetprof_agent.worker.elf_file import ElfFile
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.waiting import wait_for
from tools import host
from tools.recorded.live import running
from tools.recorded.stepped import STOPPED, WHOLE, WRONG, step_through

if platform.machine() != "x86_64":
    pytest.skip(f"{NOT_ON_THIS_ARCHITECTURE}tables are for x86-64", allow_module_level=True)

from iced_x86 import Decoder, Mnemonic

# Functions that are called directly and from a builtin.
JAVASCRIPT = """
const add = (a, b) => a + b, item = (_, i) => ({price: add(i, 1)});
for (;;) Array.from({length: 3}, item).map(each => add(each.price));
"""


def shares(argv, after_cpu_s, steps):
    with running(argv) as pid:
        wait_for(
            lambda: int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) > after_cpu_s * 1e9,
            120,
        )
        counts = step_through(pid, steps)
    found = Counter()
    for step, count in counts.items():
        found[step.verdict] += count / steps
    return found, [each for each in counts.most_common() if each[0].verdict != WHOLE][:10]


def test_the_decoder_finds_the_lengths_that_iced_does(tmp_path):
    flags = ["-shared", "-fPIC", "-O1", "-fno-strict-aliasing", f"-I{BPF_FOLDER}", "-include"]
    source = Path(__file__).with_name("instruction_length.c")
    host.run(
        ["gcc", *flags, host.CHECKOUT / "tools/recorded/kernel.h", "-o", tmp_path / "so", source]
    )
    length_of = ctypes.CDLL(tmp_path / "so").length_of
    # Its string functions have all the vector encodings.
    elf = ElfFile(io.BytesIO(Path("/usr/lib/x86_64-linux-gnu/libc.so.6").read_bytes()))
    code = elf.content(elf.section(".text"))
    lengths = {
        code[each.ip : each.ip + each.len]: each.len
        for each in Decoder(64, code)
        if each.mnemonic != Mnemonic.INVALID
    }
    assert len(lengths) > 50_000
    assert [
        each.hex() for each, size in lengths.items() if length_of(each + bytes(16)) != size
    ] == []


def test_a_symbol_is_bound_lazily_under_its_callers(tmp_path):
    """The dynamic linker's trampoline keeps its CFA in rbx."""
    program = compile_c("frameless.c", tmp_path / "lazy", "-Wl,-z,lazy")
    found, faults = shares(["/usr/bin/env", "LD_BIND_NOT=1", program, "plt"], 0.05, 2000)
    assert found[WHOLE] == pytest.approx(1), faults


@pytest.mark.parametrize(
    "algorithm",
    [
        "ecdhx25519",
        pytest.param("rsa2048", marks=pytest.mark.slow),
        pytest.param("ecdsap256", marks=pytest.mark.slow),
        pytest.param("-bytes 1024 sha512", marks=pytest.mark.slow),
        pytest.param("-bytes 1024 -evp aes-128-gcm", marks=pytest.mark.slow),
        pytest.param("-bytes 1024 -evp chacha20-poly1305", marks=pytest.mark.slow),
    ],
)
def test_openssls_assembly_is_whole(algorithm):
    argv = [shutil.which("openssl"), "speed", "-seconds", "600", *algorithm.split()]
    found, faults = shares(argv, 0.2, 10_000)
    assert found[WHOLE] >= 0.995 and not found[WRONG], faults


@pytest.mark.parametrize("tier", ["--no-sparkplug", "--jitless"])
@pytest.mark.slow
def test_v8s_code_keeps_its_callers(tier):
    if not (node := shutil.which("node")):
        pytest.skip("node is not installed")
    found, faults = shares([node, tier, "-e", JAVASCRIPT], 1, 10_000)
    assert found[STOPPED] < 0.01 and not found[WRONG], faults
