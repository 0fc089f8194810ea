import io
import random
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from fleetprof_agent.process.symbol_table import SymbolTable, pack
from fleetprof_agent.symbols.elf import read_symbols
from tests.support.puppet import build_id_of, compile_library


def labels_by_pyelftools(stream):
    table = ELFFile(stream).get_section_by_name(".symtab")
    symbols = table.iter_symbols() if table else ()
    return {each.name.encode() for each in symbols if not each["st_size"]}


def functions_by_pyelftools(stream):
    elf, names = ELFFile(stream), defaultdict(set)
    for kind in ("SHT_SYMTAB", "SHT_DYNSYM"):
        for section in elf.iter_sections(kind):
            for symbol in section.iter_symbols():
                defined = isinstance(symbol["st_shndx"], int) and symbol["st_size"]
                if defined and symbol["st_info"]["type"] == "STT_FUNC":
                    home = elf.get_section(symbol["st_shndx"])
                    offset = symbol["st_value"] - home["sh_addr"] + home["sh_offset"]
                    names[offset].add((symbol.name.partition("@")[0], symbol["st_size"]))
    return names


@pytest.fixture(params=["program", "libc", "32-bit"])
def binary(request, built_puppet, tmp_path):
    if request.param == "program":
        return built_puppet
    if request.param == "libc":
        found = subprocess.check_output(["gcc", "-print-file-name=libc.so.6"], text=True)
        return Path(found.strip())
    try:
        source = "void one(void) {} void two(void) { one(); }"
        return compile_library(tmp_path / "small.so", source, "-m32", "-nostdlib")
    except subprocess.CalledProcessError:
        pytest.skip("not on this architecture: gcc builds no 32-bit code here")


def test_every_function_agrees_with_pyelftools(binary):
    with binary.open("rb") as stream:
        expected, labels = functions_by_pyelftools(stream), labels_by_pyelftools(stream)
        symbols = read_symbols(stream)
    table = SymbolTable(pack(symbols.functions, symbols.build_id))
    assert (table.build_id, symbols.metadata.problem) == (build_id_of(binary), "")
    functions = [each for each in symbols.functions if not each[2].endswith(b"@plt")]
    functions = [each for each in functions if each[0] in expected or each[2] not in labels]
    assert len(functions) == len(expected) >= 2
    for offset, size, name in functions:
        assert (name.decode(), size) in expected[offset]
        assert table.find(offset) == (name.decode(), offset)


def test_a_function_that_encloses_another_goes_on_after_it():
    table = SymbolTable(pack([(100, 50, b"outer"), (110, 10, b"inner")], b""))
    found = [table.find(position) for position in (99, 109, 110, 120, 150)]
    assert found == [None, ("outer", 100), ("inner", 110), ("outer", 100), None]


def corrupt(content, regions, generator):
    damaged = bytearray(content)
    for _ in range(generator.randint(1, 6)):
        position = generator.randrange(*generator.choice(regions))
        width = generator.choice([1, 2, 4, 8])
        value = generator.choice([bytes(width), b"\xff" * width, generator.randbytes(width)])
        damaged[position : position + width] = value
    return bytes(
        damaged[: generator.randrange(len(damaged))] if generator.random() < 0.1 else damaged
    )


def test_corrupt_elf_files_never_raise(built_puppet):
    content, generator = built_puppet.read_bytes(), random.Random(1)
    elf = ELFFile(io.BytesIO(content))
    symtab = elf.get_section_by_name(".symtab")
    regions = [
        (4, 64),
        (64, 1024),
        (elf["e_shoff"], len(content)),
        (symtab["sh_offset"], symtab["sh_offset"] + symtab["sh_size"]),
    ]
    problems = set()
    for _ in range(1000):
        damaged = corrupt(content, regions, generator)
        symbols = read_symbols(io.BytesIO(damaged))
        SymbolTable(pack(symbols.functions, symbols.build_id))
        assert all(start + size <= len(damaged) for start, size, _ in symbols.functions)
        problems.add(symbols.metadata.problem)
    assert len(problems) >= 4


def test_a_corrupt_table_is_refused_or_gives_text():
    generator = random.Random(2)
    packed = pack([(number * 16, 16, b"function%d" % number) for number in range(100)], b"\1\2")
    refused = 0
    for _ in range(2000):
        try:
            table = SymbolTable(corrupt(packed, [(0, 8), (0, len(packed))], generator))
        except ValueError:
            refused += 1
            continue
        for position in range(0, 1600, 160):
            name, start = table.find(position) or ("none", 0)
            assert name.encode()
            assert start <= position
    assert 0 < refused < 2000
