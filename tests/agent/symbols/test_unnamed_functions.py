"""What a stripped file's functions are called, against readelf and the unstripped file."""

import io
import random
import re
import shutil
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.process.symbol_table import SymbolTable
from fleetprof_agent.runtimes.binaries import symbol_table
from fleetprof_agent.symbols import elf, functions
from tests.agent.symbols.test_elf import corrupt, functions_by_pyelftools
from tests.support.puppet import build_id_of, compile_library, compile_puppet


def stripped(path, tmp_path):
    copy = shutil.copy(path, tmp_path / "stripped")
    subprocess.run(["strip", copy], check=True)
    return copy


def table_of(path):
    return SymbolTable(symbol_table(io.BytesIO(path.read_bytes())))


def extents_by_readelf(path):
    """As offsets in the file."""
    listing = subprocess.check_output(["readelf", "--debug-dump=frames,no-follow-links", path])
    with path.open("rb") as stream:
        text = ELFFile(stream).get_section_by_name(".text")
    shift = text["sh_offset"] - text["sh_addr"]
    found = re.findall(rb"FDE cie=\w+ pc=(\w+)\.\.(\w+)", listing)
    extents = [(int(start, 16) + shift, int(end, 16) + shift) for start, end in found]
    return [each for each in extents if 0 <= each[0] - text["sh_offset"] < text["sh_size"]]


@pytest.mark.parametrize("flags", [["-O2"], ["-no-pie"], ["-static", "-DSTATIC"]], ids=" ".join)
def test_a_stripped_file_has_the_functions_that_it_had(flags, tmp_path):
    whole = compile_puppet(tmp_path / "app", *flags)
    table, extents = table_of(stripped(whole, tmp_path)), extents_by_readelf(whole)
    with whole.open("rb") as stream:
        symbols = functions_by_pyelftools(stream)
    for start, end in extents:
        assert table.span(start) == table.span(end - 1) == (start, end)
        assert table.find(start) is None
    for wanted in ("main", "subject", "inner", "outer"):
        [(start, size)] = [(at, n) for at in symbols for name, n in symbols[at] if name == wanted]
        assert table.span(start + size // 2) == (start, start + size)


def test_no_unnamed_function_takes_anything_from_a_named_one(built_puppet):
    with built_puppet.open("rb") as stream:
        named = elf.read_symbols(stream).functions
        [(start, size, _)] = [each for each in named if each[2] == b"before_gap"]
        # The file is loaded at its own offsets. Sixteen bytes with no symbol follow that function.
        claimed = [(start + 4, 64), (start + size + 4, 64)]
        found = elf.read_symbols(stream, ranges=lambda _: claimed).functions
    assert set(found) - set(named) == {(start + size + 4, 12, b"")}


def test_unnamed_functions_give_way_to_the_bound_on_a_table(built_puppet, tmp_path, monkeypatch):
    copy = stripped(built_puppet, tmp_path)
    most = len(table_of(copy)) - 3
    monkeypatch.setattr(functions, "MAX_FUNCTIONS_WITH_UNNAMED", most)
    assert len(table_of(copy)) == most


def test_a_frame_is_called_by_its_start_and_keeps_its_address(
    app, start, binaries, frame_at, tmp_path
):
    puppet = start(stripped(app, tmp_path))
    image, subject = read_process(puppet.pid, binaries), puppet.address("subject")
    first, later = frame_at(image, subject), frame_at(image, subject + 4)
    assert later == first._replace(offset=first.offset + 4)
    assert (later.name, later.build_id) == (f"stripped+{first.offset:#x}", build_id_of(app))
    assert later.extent in extents_by_readelf(app) and not later.is_named
    without_entry = frame_at(image, puppet.address("gap") + 20)
    assert (without_entry.name, without_entry.extent) == (
        f"stripped+{without_entry.offset:#x}",
        None,
    )


LABELS = r"""asm(".text\n"
    "first: .fill 8, 1, 0\n second: .fill 8, 1, 0\n"
    ".type sized, %function\n sized: .fill 8, 1, 0\n inner: .fill 8, 1, 0\n .size sized, 16\n"
    "described: .cfi_startproc\n .fill 500, 1, 0\n loop: .fill 500, 1, 0\n .cfi_endproc\n"
    "far: .fill 1000, 1, 0\n");"""


def test_a_label_names_only_what_is_surely_its_own(tmp_path):
    library = compile_library(tmp_path / "labels.so", LABELS, "-nostdlib")
    with library.open("rb") as stream:
        text = ELFFile(stream).get_section_by_name(".text")["sh_offset"]
    table = table_of(library)
    found = {at: (table.find(text + at) or [None])[0] for at in (7, 8, 15, 16, 31, 32, 1031, 1032)}
    expected = ["first", "second", "second", "sized", "sized", "described", "described", None]
    assert list(found.values()) == expected


def test_a_corrupt_eh_frame_costs_no_name(built_puppet):
    content, generator = built_puppet.read_bytes(), random.Random(3)
    section = ELFFile(io.BytesIO(content)).get_section_by_name(".eh_frame")
    region = section["sh_offset"], section["sh_offset"] + section["sh_size"] - 8
    named = elf.read_symbols(io.BytesIO(content)).functions
    for _ in range(100):
        if len(damaged := corrupt(content, [region], generator)) == len(content):
            table = SymbolTable(symbol_table(io.BytesIO(damaged)))
            assert all(table.find(at + size - 1) == (name.decode(), at) for at, size, name in named)
