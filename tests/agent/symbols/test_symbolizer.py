import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, FrameKind
from fleetprof_agent.process.mappings import read_process
from tests.support.puppet import build_id_of, compile_library, compile_puppet
from tests.support.waiting import wait_for


@pytest.fixture
def walk(app, start, binaries, symbolizer):
    """An image, and a real frame-pointer walk: inner, outer, serve, main, then libc."""
    puppet = start(app)
    *addresses, reached_null = puppet.ask("walk")
    image = read_process(puppet.pid, binaries)
    wait_for(symbolizer.prepare([(image, [], addresses)]).advance, 120)
    return image, addresses, bool(reached_null)


def names(frames):
    return [frame.name for frame in frames]


@pytest.mark.parametrize(
    "flags", [["-pie"], ["-no-pie"], ["-static", "-DSTATIC"], ["-s", "-rdynamic"]], ids=" ".join
)
def test_a_function_is_named_however_it_was_linked(flags, tmp_path, start, binaries, frame_at):
    path = compile_puppet(tmp_path / "app", *flags)
    puppet = start(path)
    frame = frame_at(read_process(puppet.pid, binaries), puppet.address("subject") + 4)
    assert frame[:4] == ("subject", FrameKind.NATIVE, str(path), build_id_of(path))
    assert frame.offset == offset_of_subject(path) + 4


def offset_of_subject(path):
    argv = ["objdump", "--disassemble=subject", "--file-offsets", path]
    listing = subprocess.check_output(argv, text=True)
    return int(re.search(r"<subject(@@Base)?> \(File Offset: (\w+)\):", listing)[2], 16)


def test_a_stripped_file_gives_its_offset_and_build_id(app, start, binaries, frame_at):
    stripped = shutil.copy(app, app.with_name("stripped"))
    subprocess.run(["strip", stripped], check=True)
    puppet = start(stripped)
    frame = frame_at(read_process(puppet.pid, binaries), puppet.address("subject"))
    assert (frame.name, frame.build_id) == (f"stripped+{frame.offset:#x}", build_id_of(app))
    assert frame.offset == offset_of_subject(app)


def test_an_address_between_two_functions_gets_neither_name(app, start, binaries, frame_at):
    puppet = start(app)
    image, first = read_process(puppet.pid, binaries), puppet.address("gap")
    offset = frame_at(image, first).offset
    assert [frame_at(image, first + step).name for step in (15, 16, 31, 32)] == [
        "before_gap",
        f"app+{offset + 16:#x}",
        f"app+{offset + 31:#x}",
        "after_gap",
    ]


def test_a_return_address_just_past_a_function_belongs_to_it(app, start, binaries, symbolizer):
    puppet = start(app)
    image, first = read_process(puppet.pid, binaries), puppet.address("gap")
    addresses = [first + 32, first + 16]
    wait_for(symbolizer.prepare([(image, [], addresses)]).advance, 120)
    assert names(symbolizer.name(image, [], addresses, False, True)) == ["after_gap", "before_gap"]


def test_libc_and_the_vdso_are_named(app, start, binaries, frame_at):
    puppet = start(app)
    image = read_process(puppet.pid, binaries)
    for function in ("qsort", "malloc", "write"):
        assert frame_at(image, puppet.address("symbol", function)).name == function
    puppet.ask("load", "linux-vdso.so.1")
    symbol = "__vdso_getcpu" if platform.machine() == "x86_64" else "__kernel_clock_getres"
    frame = frame_at(image, puppet.address("symbol", symbol))
    assert symbol.endswith(frame.name)
    assert frame.binary == "[vdso]"


def test_generated_code_is_known_by_its_address(app, start, binaries, frame_at):
    puppet = start(app)
    address = puppet.address("map") + 8
    assert frame_at(read_process(puppet.pid, binaries), address).name == f"[anon]+{address:#x}"


def test_a_symbol_that_is_not_utf_8_stays_text(app, start, binaries, frame_at, tmp_path):
    source = "static void placeholder(void) {} void *get = placeholder; void next(void) {}"
    library = compile_library(tmp_path / "odd.so", source)
    library.write_bytes(library.read_bytes().replace(b"placeholder", b"a;b\n<i>\xff\x1b[m"))
    puppet = start(app)
    puppet.ask("load", library)
    image = read_process(puppet.pid, binaries)
    assert frame_at(image, puppet.address("symbol", "next") - 1).name == "a;b\n<i>\\xff\x1b[m"


def frames_to_entry(symbolizer, image, addresses):
    pending = symbolizer.prepare([])
    symbolizer.entries.request(image, addresses, pending)
    wait_for(pending.advance, 120)
    return symbolizer.entries.frames_to_entry(image, addresses)


def test_a_walk_is_whole_once_it_has_come_to_the_caller_of_main(walk, symbolizer):
    image, addresses, _ = walk
    inner, outer, serve, main, libc, *_ = addresses
    frames = symbolizer.name(image, [], addresses, False, True)
    assert names(frames[:4]) == ["inner", "outer", "serve", "main"]
    assert "libc" in Path(frames[4].binary).name
    assert frames_to_entry(symbolizer, image, addresses) >= 5
    assert not frames_to_entry(symbolizer, image, [inner, outer, serve, main])
    if platform.machine() == "x86_64":
        assert frames_to_entry(symbolizer, image, [inner, main, libc, 0x1234]) == 3


def test_a_walk_to_the_start_of_a_thread_is_whole_without_any_symbols(
    app, start, binaries, symbolizer
):
    puppet = start(app)
    *addresses, _ = puppet.ask("walk-thread")
    image = read_process(puppet.pid, binaries)
    assert frames_to_entry(symbolizer, image, addresses) >= 3
    assert not frames_to_entry(symbolizer, image, addresses[:2])
    assert not any(binaries.table(each.binary.identity) for each in image.mappings)


def test_the_root_of_a_stack_says_why_it_ends(walk, symbolizer):
    image, (inner, outer, serve, main, *_), _ = walk

    def name(addresses, truncated=False, reached_null=False):
        return names(symbolizer.name(image, [], addresses, truncated, reached_null))

    garbage = 0x1234
    assert name([inner, outer], truncated=True) == ["inner", "outer", TRUNCATED.name]
    assert name([inner, outer], reached_null=True) == ["inner", "outer"]
    assert name([inner, outer]) == ["inner", "outer", INCOMPLETE.name]
    assert name([inner, garbage, serve, main], reached_null=True) == ["inner", INCOMPLETE.name]
    assert name([inner, garbage], truncated=True) == ["inner", INCOMPLETE.name]
    assert name([garbage, outer]) == [INCOMPLETE.name]
    assert name([inner, main]) == ["inner", "main", INCOMPLETE.name]
    assert symbolizer.name(None, [], [inner], False, True) == (INCOMPLETE,)
    assert symbolizer.name(None, [], [], False, False) == (INCOMPLETE,)


def test_an_unnamed_frame_is_not_remembered_once_the_table_is_there(
    app, start, binaries, symbolizer, frame_at
):
    puppet = start(app)
    image, address = read_process(puppet.pid, binaries), puppet.address("subject")
    assert symbolizer.name(image, [], [address], False, True)[0].name.startswith("app+0x")
    assert symbolizer.scheduler.worker_cpu_ns == 0
    assert frame_at(image, address).name == "subject"


@pytest.mark.parametrize("damage", ["cut off", "1 GB of symbols"])
def test_a_bad_file_is_reported_and_harms_no_other(
    damage, app, start, binaries, symbolizer, frame_at, tmp_path
):
    library = compile_library(tmp_path / "bad.so", "void lost(void) {}")
    build_id, content = build_id_of(library), bytearray(library.read_bytes())
    sections = int.from_bytes(content[0x28:0x30], "little")
    if damage == "cut off":
        os.truncate(library, sections + 10)
    else:
        symtab = next(at for at in range(sections, len(content), 64) if content[at + 4] == 2)
        content[symtab + 0x20 : symtab + 0x28] = (1 << 30).to_bytes(8, "little")
        library.write_bytes(content)
        os.truncate(library, 2 << 30)
    puppet = start(app)
    puppet.ask("load", library)
    image = read_process(puppet.pid, binaries)

    frame = frame_at(image, puppet.address("symbol", "lost"))
    assert (frame.name[:9], frame.build_id) == ("bad.so+0x", build_id)
    bad = image.mapping_at(puppet.address("symbol", "lost")).binary
    reason, message = symbolizer.why_unnamed(bad, "")
    assert (reason, symbolizer.problems()) == ("SymbolsUnreadable", [])
    assert ("cut off" if damage == "cut off" else "4,000,000 symbols") in message
    assert frame_at(image, puppet.address("subject")).name == "subject"


def test_a_1_gb_binary_is_named_without_being_read_whole(app, start, binaries, frame_at):
    os.truncate(app, 1 << 30)  # Twice the memory that the worker may have.
    puppet = start(app)
    assert frame_at(read_process(puppet.pid, binaries), puppet.address("subject")).name == "subject"
