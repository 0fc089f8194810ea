"""Recognising Ruby's files, and reading a process. The truth is their symbols, and Ruby itself."""

import contextlib
import io
import json
import os
import random
import subprocess

import pytest

from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.adoption import Found, NotReadyError, UnsupportedError
from fleetprof_agent.runtimes.ruby import thread_local
from fleetprof_agent.runtimes.ruby.builds import Build
from fleetprof_agent.runtimes.ruby.inspection import inspect
from fleetprof_agent.runtimes.ruby.layouts import LAYOUTS
from fleetprof_agent.runtimes.ruby.runtime import Ruby, place_of_context
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.elf_symbols import Symbols
from fleetprof_agent.worker.jobs import UnusableError
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tools import host
from tools.languages import RUBY_VERSIONS, SYSTEM, find_ruby
from tools.shops import builds

pytestmark = pytest.mark.skipif(
    os.uname().machine != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}Ruby frames"
)

VERSIONS = [pytest.param(v, marks=[] if v == SYSTEM else pytest.mark.slow) for v in RUBY_VERSIONS]
READER = "__thread long before = 1; __thread long *context; long first(void) { return context[9]; }"
MAIN = r"""#include <stdio.h>
long first(void), *where(void), *pointer;
int main(void) {
    asm("mov %%fs:0, %0" : "=r"(pointer));
    printf("%p %p %p\n", first, where(), pointer);
    fflush(stdout);
    return getchar();
}"""


def opened(content):
    elf = ElfFile(io.BytesIO(content))
    return elf, Symbols(elf)


def library(version=SYSTEM):
    return builds.Build("ruby", version).machine


def with_value(symbol, value):
    content = bytearray(library().read_bytes())
    elf, symbols = opened(content)
    address = symbols.exported(symbol).address
    segment = next(each for each in elf.segments if 0 <= address - each.p_vaddr < each.p_filesz)
    at = address - segment.p_vaddr + segment.p_offset
    content[at : at + len(value)] = value
    return content


def memory_of(pid, damage=lambda data: data):
    def read_some(address, size):
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory, contextlib.suppress(OSError):
            return damage(os.pread(memory.fileno(), size, address))
        return b""

    return ProcessMemory(read_some)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_layout_is_the_one_that_ruby_finds_in_itself(version):
    ruby = find_ruby(version)
    series = host.run([ruby, "-e", "print RUBY_VERSION"]).stdout.rpartition(".")[0]
    found = json.loads(host.run([ruby, host.CHECKOUT / "tools/ruby_layout.rb"]).stdout)
    assert found == LAYOUTS[series]._asdict()


@pytest.mark.slow
@pytest.mark.parametrize("version", LAYOUTS)
def test_a_stripped_build_has_its_parts_where_its_symbols_were(version, tmp_path):
    host.run(["strip", "-o", tmp_path / "stripped", library(version)])
    build = Build.unpack(inspect(*opened((tmp_path / "stripped").read_bytes())))
    elf, symbols = opened(library(version).read_bytes())
    start, _, offset = elf.code[0]
    for name, found in ((b"rb_vm_exec", build.loop_entry), (b"vm_exec_core", build.loop_core)):
        address, size = symbols.find(name)
        assert found.start == address - start + offset and size <= len(found) <= size + 64
    assert symbols.find(b"ruby_global_symbols").address + 16 in build.symbol_tables


def test_a_program_that_only_links_ruby_is_not_taken_for_it():
    assert inspect(*opened(find_ruby().read_bytes())) is None


@pytest.mark.parametrize(
    ("symbol", "value", "message"),
    [
        (b"ruby_version", b"2.7.8\0", "^Ruby 2.7.8$"),
        (b"ruby_version", b"4.1.0\0", "^Ruby 4.1.0$"),
        (b"ruby_patchlevel", b"\xff" * 4, r"^a preview of Ruby 3\.\d"),
        (b"rb_errinfo", b"\x90" * 32, r"^a build of Ruby 3\.\d.* with an unknown layout$"),
    ],
)
def test_an_unknown_build_is_refused_with_its_version(symbol, value, message):
    build = inspect(*opened(with_value(symbol, value)))
    with pytest.raises(UnsupportedError, match=message):
        Ruby.adopt(None, None, Found(None, None, build, 0))


@pytest.mark.parametrize("rounds", [5, pytest.param(300, marks=pytest.mark.slow)])
def test_a_damaged_file_gives_an_answer_or_is_unusable(rounds):
    whole, chance, answers = library().read_bytes(), random.Random(1), []
    index = opened(whole)[0].section(".eh_frame_hdr")
    parts = [range(4, 1 << 17), range(index.sh_offset, index.sh_offset + index.sh_size)]
    parts.append(range(len(whole) - 2048, len(whole)))
    for _ in range(rounds):
        content = bytearray(whole)
        for part in parts:
            for at in chance.sample(part, len(part) // 200):
                content[at] = chance.randrange(256)
        try:
            answers.append(json.dumps(inspect(*opened(content))))
        except UnusableError:
            answers.append("")
    assert any("loop_core" in each for each in answers) and max(map(len, answers)) < 1000


@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc"])
@pytest.mark.parametrize(
    "flags",
    [
        "-shared",
        "-shared -fno-plt",
        "-shared -ftls-model=local-dynamic -fvisibility=protected",
        "-shared -ftls-model=initial-exec",
        "-shared -mtls-dialect=gnu2",
        "-c",
        "-c -mtls-dialect=gnu2",
        "-c -fno-PIC -fPIE -fstack-protector-all",
    ],
)
def test_a_thread_local_is_found_however_it_is_compiled(compiler, flags, tmp_path):
    reader, program = tmp_path / "reader.o", tmp_path / "program"
    (tmp_path / "reader.c").write_text(READER + "long **where(void) { return &context; }")
    (tmp_path / "main.c").write_text(MAIN)
    host.run([compiler, "-O2", "-fPIC", *flags.split(), "-o", reader, tmp_path / "reader.c"])
    host.run([compiler, "-o", program, tmp_path / "main.c", reader])
    elf, symbols = opened((reader if "-shared" in flags else program).read_bytes())
    first = symbols.find(b"first")
    found = thread_local.read_by(elf.read_at(*first), first.address)
    build = Build(*[None] * len(Build._fields))._replace(context=found, has_glibc=compiler == "gcc")
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        function, variable, base = (int(each, 16) for each in process.stdout.readline().split())
        memory = memory_of(process.pid)
        block, offset = place_of_context(memory, build, function - first.address)
        if block:
            base = memory.number(memory.number(base + 8) + block)
    assert base + offset == variable


@pytest.fixture(scope="module")
def started():
    """A process whose VM has started, and what the agent knows of it before it reads it."""
    script = "puts; $stdout.flush; gets"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([find_ruby(), "--disable-gems", "-e", script], **pipes) as process:
        process.stdout.readline()
        image = read_process(process.pid, BinaryCache())
        code = next(each for each in image.mappings if each.binary.path == str(library()))
        build = inspect(*opened(library().read_bytes()))
        yield process.pid, Found(image, code.binary, build, code.start - code.offset)


def test_a_vm_that_has_not_started_is_tried_again(started):
    pid, found = started
    with pytest.raises(NotReadyError):
        Ruby.adopt(None, memory_of(pid, lambda data: bytes(len(data))), found)


def test_objects_of_another_layout_are_not_adopted(started):
    pid, found = started
    other = found._replace(build=found.build | {"version": "4.0.0"})
    assert Ruby.adopt(None, memory_of(pid), found).offsets.symbols
    with pytest.raises(ReadError, match=r"Ruby 4\.0\.0"):
        Ruby.adopt(None, memory_of(pid), other)


@pytest.mark.parametrize("rounds", [20, pytest.param(3000, marks=pytest.mark.slow)])
def test_damaged_objects_are_adopted_or_refused(started, rounds):
    (pid, found), chance, refused = started, random.Random(2), 0

    def damage(data):
        return chance.randbytes(len(data)) if chance.random() < 0.05 else data

    for _ in range(rounds):
        try:
            Ruby.adopt(None, memory_of(pid, damage), found)
        except ReadError:
            refused += 1
    assert refused >= rounds / 2
