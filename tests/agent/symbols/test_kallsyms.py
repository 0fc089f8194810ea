import re
from pathlib import Path

import pytest

from fleetprof.profiles.model import FrameKind
from fleetprof_agent.process.symbol_table import SymbolTable
from fleetprof_agent.symbols import kallsyms, kernel
from fleetprof_agent.symbols.kallsyms import kernel_symbols_problem
from tests.support.waiting import wait_for

# Written to the format, since the kernel under test may have no modules.
LISTING = b"""\
0000000000001000 A fixed_percpu_data
ffffffff81000000 T _stext
ffffffff81000000 T startup_64
ffffffff81000000 T _text
ffffffff81000100 T __pfx_vfs_read
ffffffff81000110 T vfs_read
ffffffff81000200 T _etext
ffffffff82000000 D jiffies
ffffffffc0002080 t xfs_last\t[xfs]
ffffffffc0002000 t xfs_first\t[xfs]
ffffffffc0009000 t bpf_prog_1234_filter\t[bpf]
ffffffffc000a000 t nft_only\t[nf_tables]
"""


@pytest.mark.parametrize(
    ("address", "name"),
    [
        (0xFFFFFFFF81000000, "startup_64"),
        (0xFFFFFFFF81000108, None),
        (0xFFFFFFFF810001FF, "vfs_read"),
        (0xFFFFFFFF81000200, None),
        (0xFFFFFFFF82000008, None),
        (0xFFFFFFFFC000207F, "xfs_first\t[xfs]"),
        (0xFFFFFFFFC0002FFF, "xfs_last\t[xfs]"),
        (0xFFFFFFFFC0003000, None),
        (0xFFFFFFFFC0009010, None),
        (0xFFFFFFFFC000A010, "nft_only\t[nf_tables]"),
        (0xFFFFFFFFC000B000, None),
    ],
)
def test_a_kernel_function_ends_where_its_code_must(address, name):
    table = SymbolTable(kallsyms.kernel_table(LISTING.splitlines()))
    assert (table.find(address) or [None])[0] == name


@pytest.fixture
def address_of(root):
    listing = Path("/proc/kallsyms").read_text()
    return lambda name: int(re.search(rf"^(\w+) T {name}$", listing, re.MULTILINE)[1], 16)


def test_a_kernel_thread_is_named_and_complete(address_of, symbolizer):
    addresses = [address_of("schedule"), address_of("vfs_read") + 8, 2**64 - 4096]
    wait_for(symbolizer.prepare([(None, addresses, [])]).advance, 120)
    frames = symbolizer.name(None, addresses, [], False, False)
    assert [frame.name for frame in frames] == ["schedule", "vfs_read", "[kernel]"]
    assert {(frame.kind, frame.offset) for frame in frames} == {(FrameKind.KERNEL, 0)}
    assert bytes.fromhex(frames[0].build_id) in Path("/sys/kernel/notes").read_bytes()
    assert frames[0].build_id
    assert kernel_symbols_problem() is None
    assert symbolizer.problems() == []


def test_the_table_is_built_again_when_modules_change(
    address_of, symbolizer, binaries, tmp_path, monkeypatch
):
    """/proc/modules is replaced by a file, since loading a module would change the host."""
    modules = tmp_path / "modules"
    monkeypatch.setattr(kallsyms, "MODULES", modules)
    monkeypatch.setattr(kernel, "MODULE_CHECK_S", 0)
    stacks, tables = [(None, [address_of("schedule")], [])], []
    for listing in ("xfs 10 0 - Live 0xc0", "xfs 10 7 - Live 0xc0", "xfs 10 7 - Live 0xd0"):
        modules.write_text(listing)
        wait_for(symbolizer.prepare(stacks).advance, 120)
        tables.append(binaries.table(kernel.KERNEL))
    assert tables[0] is tables[1] is not tables[2] is not None


@pytest.mark.parametrize(
    ("listing", "reason", "remedy"),
    [
        (re.sub(rb"(?m)^\w{16}", b"0" * 16, LISTING), "KernelSymbolsHidden", "kptr_restrict"),
        (None, "KernelSymbolsUnavailable", "CONFIG_KALLSYMS"),
    ],
    ids=["hidden", "missing"],
)
def test_without_kallsyms_kernel_frames_are_unnamed_and_the_remedy_is_given(
    listing, reason, remedy, symbolizer, tmp_path, monkeypatch
):
    """The fault is injected, since kptr_restrict is a setting of the whole host."""
    if listing:
        (tmp_path / "kallsyms").write_bytes(listing)
    monkeypatch.setattr(kallsyms, "KALLSYMS", tmp_path / "kallsyms")
    addresses = [0xFFFFFFFF81000110]
    assert symbolizer.prepare([(None, addresses, [])]).advance()
    assert [frame.name for frame in symbolizer.name(None, addresses, [], False, False)] == [
        "[kernel]"
    ]
    assert remedy in dict(symbolizer.problems())[reason]
    assert symbolizer.problems() == [kernel_symbols_problem()]
