"""The names in what real compilers make."""

import io
import lzma
import platform
import random
import re
import shutil
import string
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from fleetprof.symbols.demangling import MAX_LENGTH, demangle
from fleetprof_agent.process.symbol_table import SymbolTable
from fleetprof_agent.runtimes.binaries import functions, symbol_table
from fleetprof_agent.symbols.elf import debug_table, read_symbols
from fleetprof_agent.symbols.metadata import unpack_metadata
from fleetprof_agent.worker.jobs import UnusableError
from tests.agent.symbols.test_elf import corrupt
from tests.support.debug_files import split
from tests.support.puppet import build_id_of, compile_puppet
from tests.support.workloads import SOURCES
from tools.golang import build_go

CPP = """
namespace shop {
template <class T> struct Cart { T total(int) const { return T(); } ~Cart() {} };
bool operator<(Cart<int>&, Cart<int>&) { return true; }
template <class T> struct AVeryLongNameOfATemplate {};
template <class T> using L = AVeryLongNameOfATemplate<AVeryLongNameOfATemplate<T>>;
template <class T> struct Deep { void operator->() {} };
}
using namespace shop;
int main() { Deep<L<L<L<int>>>>().operator->(); Cart<int>().total(1); }
"""
RUST = """
pub struct Cart;
impl Clone for Cart { #[inline(never)] fn clone(&self) -> Cart { Cart } }
pub mod prices { #[inline(never)] pub fn total() {} }
fn main() { let _ = Cart.clone(); prices::total(); }
"""


def names_in(path):
    with open(path, "rb") as stream:
        return {
            offset: name.decode() for offset, _, name in read_symbols(stream, functions).functions
        }


def compile_with(compiler, source, *arguments):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed; run `tools/setup --with-qemu`")
    subprocess.run([compiler, *arguments, "-"], input=source, text=True, check=True)


def test_cpp_is_demangled_and_long_arguments_are_left_out(tmp_path):
    compile_with("g++", CPP, "-o", tmp_path / "shop", "-x", "c++")
    assert set(names_in(tmp_path / "shop").values()) >= {
        "shop::Cart<int>::total",
        "shop::Cart<int>::~Cart",
        "shop::operator<",
        "shop::Deep<...>::operator->",
    }


@pytest.mark.parametrize("flags", [[], ["-Csymbol-mangling-version=v0"]], ids=["default", "v0"])
def test_rust_is_demangled_without_its_hashes(flags, tmp_path):
    compile_with("rustc", RUST, *flags, "--crate-name=shop", "-o", tmp_path / "shop")
    names = set(names_in(tmp_path / "shop").values())
    assert names >= {"shop::prices::total", "<shop::Cart as core::clone::Clone>::clone"}
    assert not [name for name in names if re.search(r"^_ZN|^_R[A-Z]|::h[0-9a-f]{16}$", name)]


def test_a_legacy_rust_name_is_not_taken_for_cpp():
    symbol = "_ZN1t4main28_$u7b$$u7b$closure$u7d$$u7d$17h07b2e1cf36057c7aE"
    assert demangle(symbol) == "t::main::{{closure}}"


def test_hostile_symbols_stay_bounded():
    digits = string.digits + string.ascii_uppercase
    doubling = "_Z1fI1aIiiE" + "".join(f"S0_IS{each}_S{each}_E" for each in digits[1:]) + "Evv"
    seeds = [doubling, "_Z1f" + "P" * 4000 + "i", "_ZN4shop4CartIiE5totalEi", "_RNvCs1_1t4main"]
    generator = random.Random(3)
    for symbol in seeds:
        for _ in range(300):
            assert 0 < len(demangle(symbol)) <= max(MAX_LENGTH, len(symbol))
            at = generator.randrange(2, len(symbol))
            letter = generator.choice(digits + "_is")
            symbol = symbol[:at] + letter + symbol[at + 1 :]  # noqa: PLW2901


def test_a_stripped_go_program_has_the_names_of_its_symbol_table(tmp_path):
    program = build_go(SOURCES / "gopher.go", tmp_path / "gopher")
    expected = {at: name for at, name in names_in(program).items() if name.startswith("main.")}
    subprocess.run(["strip", program], check=True)
    assert "main.leaf" in expected.values()
    assert expected.items() <= names_in(program).items()


@pytest.mark.parametrize("flags", [[], ["-fcf-protection", "-Wl,-z,ibtplt,-z,now"]], ids=str)
def test_plt_stubs_agree_with_objdump(flags, tmp_path):
    if platform.machine() != "x86_64":
        pytest.skip("not on this architecture: only x86-64's stubs are named")
    program = compile_puppet(tmp_path / "app", *flags)
    listing = subprocess.check_output(["objdump", "-d", "--file-offsets", program], text=True)
    stubs = re.findall(r"^\w+ <(\w+@plt)> \(File Offset: (\w+)\):", listing, re.MULTILINE)
    found = {at: name for at, name in names_in(program).items() if name.endswith("@plt")}
    assert found == {int(at, 16): name for name, at in stubs}
    assert "puts@plt" in found.values()


def with_mini_debug_info(program, compressed):
    program.with_name("mini").write_bytes(compressed)
    adding = f"--add-section=.gnu_debugdata={program.with_name('mini')}"
    subprocess.run(["objcopy", adding, program], check=True)
    return program.read_bytes()


def test_a_compression_bomb_leaves_the_other_names(app):
    bomb = lzma.compress(bytes(65 << 20), preset=0)
    symbols = read_symbols(io.BytesIO(with_mini_debug_info(app, bomb)))
    assert "more than 64 MB" in symbols.metadata.problem
    assert b"subject" in [name for _, _, name in symbols.functions]


def test_corrupt_links_stubs_and_debug_files_never_raise(app):
    debug, build_id = split(app, link=True).read_bytes(), build_id_of(app)
    content = with_mini_debug_info(app, lzma.compress(debug, preset=0))
    elf, generator = ELFFile(io.BytesIO(content)), random.Random(4)
    names = (".gnu_debuglink", ".gnu_debugdata", ".plt", ".rela.plt", ".dynsym", ".shstrtab")
    regions = [
        (each["sh_offset"], each["sh_offset"] + each["sh_size"])
        for each in map(elf.get_section_by_name, names)
    ]
    problems = set()
    for _ in range(300):
        damaged = corrupt(content, [*regions, (elf["e_shoff"], len(content))], generator)
        metadata = unpack_metadata(SymbolTable(symbol_table(io.BytesIO(damaged))).metadata)
        assert b"/" not in metadata.link
        unpack_metadata(corrupt(metadata.pack(), [(0, 6)], generator))
        try:
            damaged = corrupt(debug, [(0, len(debug))], generator)
            SymbolTable(debug_table(io.BytesIO(damaged), build_id, -1, 0, 1 << 20, 0))
        except UnusableError as error:
            problems.add(str(error))
        problems.add(metadata.problem)
    assert len(problems) >= 4
