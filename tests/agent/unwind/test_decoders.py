"""The tables against what binutils reads from the same files."""

import io
import platform
import random
import re
import shutil
import struct
import subprocess
from bisect import bisect_right
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from fleetprof_agent.runtimes.binaries import unwind_spans
from fleetprof_agent.runtimes.go import binary
from fleetprof_agent.unwind.rows import FP_AT_FP, FP_LOST, FP_UNCHANGED, ROW, Kind
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.jobs import UnusableError
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tools import host
from tools.golang import build_go

if platform.machine() != "x86_64":
    pytest.skip(f"{NOT_ON_THIS_ARCHITECTURE}tables are for x86-64", allow_module_level=True)

from fleetprof_agent.unwind import table
from fleetprof_agent.unwind.inference import inferred_spans

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
WORKLOADS = host.CHECKOUT / "tests" / "workloads"
REGISTERS = ["rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp"]
REGISTERS += [f"r{number}" for number in range(8, 16)]


class Rule(NamedTuple):
    kind: Kind
    value: int
    fp: int
    note: int


def read_rows(rows):
    """As rows_shared.h has them: 4 bits of kind, 8 for the frame pointer, and a signed value."""
    for offset, rule in struct.iter_unpack("<Ii", rows):
        note = rule >> 12 & 7 if rule & 15 in (Kind.SP, Kind.FP) else 0
        yield offset, Rule(Kind(rule & 15), (rule >> 12) - note, rule >> 4 & 255, note)


def output_of(*argv):
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def rule_finder(path, rows=None):
    """From an address to its rule, with the segments as readelf sees them."""
    rows = list(
        read_rows(
            table.build(io.BytesIO(path.read_bytes()), unwind_spans) if rows is None else rows
        )
    )
    offsets = [offset for offset, _ in rows]
    code = re.search(r"LOAD +(\S+) (\S+) .* R.E ", output_of("readelf", "-lW", path))
    shift = int(code[1], 16) - int(code[2], 16)
    return lambda address: rows[bisect_right(offsets, address + shift) - 1][1]


def rows_by_readelf(path):
    """Each row's address, and its columns."""
    text = output_of("readelf", "--debug-dump=frames-interp,no-follow-links", path)
    for entry in re.sub(r"r\d+ \((\w+)\)", r"in-\1", text).split("\n\n"):
        heading, *lines = entry.strip().splitlines() or [""]
        if (span := re.search(r"FDE .* pc=(\w+)\.\.(\w+)", heading)) and lines:
            names = lines[0].split()[1:]
            rows = {int(line.split()[0], 16): line.split()[1:] for line in lines[1:]}
            for address, columns in rows.items():
                if 0 < int(span[1], 16) <= address < int(span[2], 16):
                    yield address, dict(zip(names, columns, strict=True))


def agrees(rule, columns):
    if columns["ra"] == "u":
        return rule.kind == Kind.OUTERMOST
    if columns["ra"].startswith("in-") and columns["CFA"].startswith("rsp"):
        value = int(columns["CFA"][3:]) << 4 | REGISTERS.index(columns["ra"][3:])
        return rule[:2] == (Kind.RETURN_IN_REGISTER, value)
    if columns["ra"] != "c-8":
        return rule.kind == (Kind.SIGNAL if columns["ra"] == "exp" else Kind.UNSUPPORTED)
    if columns["CFA"] == "exp":
        return rule.kind in (Kind.PLT, Kind.FP_DEREF, Kind.SP_DEREF, Kind.INDEXED)
    register, offset = re.fullmatch(r"(\w+)([+-]\d+)", columns["CFA"]).groups()
    fp = columns.get("rbp", "u")
    fps = {"u": [FP_UNCHANGED, FP_LOST], "s": [FP_UNCHANGED], "exp": [FP_AT_FP, FP_LOST]}
    slot = -int(fp[1:]) // 8 if fp.startswith("c-") else FP_LOST
    expected = {"rsp": (Kind.SP, int(offset)), "rbp": (Kind.FP, int(offset))}.get(
        register, (Kind.REGISTER, int(offset) << 4 | REGISTERS.index(register))
    )
    bx = columns.get("rbx", "u")
    below_cfa = -int(bx[1:]) if bx.startswith("c-") and register in ("rsp", "rbp") else 0
    if rule.note not in (below_cfa // 8 - 1 if 16 <= below_cfa <= 56 else 0, 7):
        return False
    return rule[:2] == expected and rule.fp in fps.get(fp, [slot if slot < FP_AT_FP else FP_LOST])


def compiled(folder, *flags):
    program = folder / "program"
    output_of("gcc", "-O2", "-pthread", *flags, "-o", program, WORKLOADS / "shapes.c")
    return program


@pytest.fixture(scope="module")
def gopher(tmp_path_factory):
    return build_go(WORKLOADS / "gopher.go", tmp_path_factory.mktemp("go") / "gopher")


@pytest.mark.parametrize(
    "name", ["libc.so.6", "ld-linux-x86-64.so.2", "libstdc++.so.6", "libcrypto.so.3"]
)
def test_every_row_of_a_real_library_is_what_readelf_reads(name, monkeypatch):
    # Where the library is wrong about itself.
    monkeypatch.setattr(table, "landmark_spans", lambda _elf: ())
    monkeypatch.setattr(table, "_MAX_SUSPECTS", 0)
    rule_at, rows = rule_finder(LIBRARIES / name), list(rows_by_readelf(LIBRARIES / name))
    assert len(rows) > 1000
    assert [(hex(at), row, rule_at(at)) for at, row in rows if not agrees(rule_at(at), row)] == []


@pytest.mark.parametrize(
    "flags",
    [["-static"], ["-no-pie"], ["-g", "-gz", "-fno-asynchronous-unwind-tables"]],
    ids=["static", "fixed address", "compressed .debug_frame"],
)
def test_every_row_of_a_program_is_what_readelf_reads(tmp_path, flags, monkeypatch):
    monkeypatch.setattr(table, "MAX_INFERRED_BYTES", 0)
    monkeypatch.setattr(table, "landmark_spans", lambda _elf: ())
    program = compiled(tmp_path, *flags)
    rule_at, rows = rule_finder(program), list(rows_by_readelf(program))
    assert len(rows) > 30
    assert [(hex(at), row) for at, row in rows if not agrees(rule_at(at), row)] == []


def test_the_signal_trampoline_the_plt_and_the_threads_entries_are_told_apart():
    kinds = Counter(
        rule.kind
        for _, rule in read_rows(table.build(io.BytesIO((LIBRARIES / "libc.so.6").read_bytes())))
    )
    assert kinds[Kind.SIGNAL] == 1 and kinds[Kind.PLT] >= 1 and kinds[Kind.OUTERMOST] >= 2


def test_a_file_without_section_headers_gives_the_same_rules(tmp_path):
    program = compiled(tmp_path)
    content = bytearray(program.read_bytes())
    content[0x28:0x30] = bytes(8)
    rule_at = rule_finder(program, table.build(io.BytesIO(content), unwind_spans))
    assert all(agrees(rule_at(at), row) for at, row in rows_by_readelf(program))


def test_inferred_rows_are_those_that_the_compiler_wrote():
    program = Path(host.find_program("readelf")).resolve()
    elf = ElfFile(io.BytesIO(program.read_bytes()))
    text = elf.section(".text")
    spans = list(inferred_spans({text.sh_addr: elf.content(text)}, elf.header.e_entry))
    rule_at, verdicts = rule_finder(program, table.rows_of(elf, spans)), Counter()
    for address, row in rows_by_readelf(program):
        rule = rule_at(address)
        if row["CFA"].startswith("rsp") and row["ra"] == "c-8" and rule.kind != Kind.FP:
            is_right = rule[:2] == (Kind.SP, int(row["CFA"][3:]))
            verdicts["none" if rule.kind == Kind.NONE else is_right] += 1
    assert not verdicts[False]
    assert verdicts[True] > 0.8 * verdicts.total() > 1000


def test_musl_gets_rows_for_its_exported_functions():
    if not shutil.which("musl-gcc"):
        pytest.skip("musl-tools is not installed; `make test` sets it up on Debian")
    libc = Path("/usr/lib/x86_64-linux-musl/libc.so")
    rule_at = rule_finder(libc)
    entries = re.findall(r"^(\w+) T (?!_dlstart)", output_of("nm", "-D", libc), re.MULTILINE)
    rules = Counter(rule_at(int(address, 16))[:2] for address in entries)
    assert set(rules) <= {(Kind.SP, 8), (Kind.NONE, 0)}
    assert rules[Kind.SP, 8] > 0.97 * len(entries)


def test_a_go_programs_rows_are_those_of_its_debug_frame(gopher):
    rule_at, rules = rule_finder(gopher), Counter()
    for address, row in rows_by_readelf(gopher):
        rule = rule_at(address)
        rules[rule.kind] += 1
        assert rule.kind != Kind.SP or f"rsp+{rule.value}" == row["CFA"], hex(address)
    assert rules[Kind.SP] > 0.97 * rules.total() > 1000


@pytest.mark.parametrize("hides_text", [False, True])
def test_a_stripped_go_program_has_the_names_that_its_symbols_had(tmp_path, gopher, hides_text):
    program = Path(shutil.copy(gopher, tmp_path))
    symbols = re.findall(r"^(\w+) T (main\..*)", output_of("nm", program), re.MULTILINE)
    output_of("strip", program)
    content = bytearray(program.read_bytes())
    if hides_text:  # As Go does from 1.26 on.
        at = re.search(rb"[\xf0\xf1]\xff\xff\xff\0\0\x01\x08", content).start()
        content[at + 24 : at + 32] = bytes(8)
    elf = ElfFile(io.BytesIO(content))
    [(start, _, offset)] = elf.code
    found = {(at - offset + start, name.decode()) for at, _, name in binary.functions(elf)}
    assert len(symbols) >= 4
    assert {(int(address, 16), name) for address, name in symbols} <= found


def test_a_file_for_another_machine_is_refused(tmp_path):
    content = bytearray(compiled(tmp_path).read_bytes())
    content[18] = 183
    with pytest.raises(UnusableError, match="not for x86-64"):
        table.build(io.BytesIO(content), unwind_spans)


@pytest.mark.parametrize("part", [".eh_frame", ".text", ".gopclntab", "headers"])
def test_a_damaged_file_gives_a_sound_table_or_a_refusal(tmp_path, gopher, part):
    flags = ["-fno-asynchronous-unwind-tables"] if part == ".text" else []
    original = (gopher if part == ".gopclntab" else compiled(tmp_path, *flags)).read_bytes()
    elf = ElfFile(io.BytesIO(original))
    regions = [(0, 0x400), (elf.header.e_shoff, len(original) - elf.header.e_shoff)]
    if section := elf.section(part):
        regions = [(section.sh_offset, section.sh_size), (section.sh_offset, 72)]
    generator, outcomes = random.Random(part), set()
    for _ in range(40 if part == ".gopclntab" else 150):
        content = bytearray(original)
        start, length = generator.choice(regions)
        for _ in range(generator.choice([1, 4, 40])):
            content[start + generator.randrange(length)] = generator.choice(
                [0, 0x80, 0xFF, generator.randrange(256)]
            )
        try:
            rows = table.build(io.BytesIO(content), unwind_spans)
        except UnusableError as error:
            outcomes.add(str(error))
            continue
        offsets = [offset for offset, _ in read_rows(rows)]
        assert offsets == sorted(set(offsets))
        assert not rows or ROW.unpack(rows[-ROW.size :])[1] == Kind.NONE
        outcomes.add(rows)
    assert len(outcomes) > 3
