"""Names, lines and inlined calls that `report` adds, against what addr2line says."""

import functools
import http.server
import re
import shutil
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from fleetprof.profiles.model import Frame, Profile, unnamed
from fleetprof.profiles.pprof import write_profile
from fleetprof_agent.standalone import elf_reader
from fleetprof_agent.standalone.elf_reader import build_id_of
from fleetprof_client.symbolize.files import DebugFileFinder
from fleetprof_client.symbolize.resolver import Resolver
from tests.support.cli import fleetprof
from tests.support.profiles import interval, stack

SOURCE = """\
volatile long sink;
static inline __attribute__((always_inline)) void innermost(long n) {
    sink += n * 3;
}
static inline __attribute__((always_inline)) void middle(long n) {
    for (long i = 0; i < n; i++)
        innermost(i);
}
static __attribute__((noinline)) void outer(long n) {
    middle(n);
    sink = 7;
}
int main(int argc, char **argv) { outer(argc); return 0; }
"""
ON_THE_NODE = "/opt/no-such-folder/app"


def run(*argv):
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


class App:
    """A profile with one unnamed sample at each instruction of `outer`."""

    def __init__(self, folder, *flags):
        self.path, self.debug = folder / "app", folder / "debug" / "any-name"
        (folder / "app.c").write_text(SOURCE)
        self.debug.parent.mkdir()
        run("gcc", "-O2", "-g", "-Wl,--build-id", *flags, "-o", self.path, folder / "app.c")
        run("objcopy", "--only-keep-debug", "--compress-debug-sections", self.path, self.debug)
        listing = run("objdump", "-F", "--disassemble=outer", self.path)
        start, offset = re.search(r"(\w+) <outer> \(File Offset: (\w+)\):", listing).groups()
        self.addresses = re.findall(r"^ +(\w+):\t.*\t", listing, re.MULTILINE)
        offsets = [int(each, 16) - int(start, 16) + int(offset, 16) for each in self.addresses]
        self.build_id = build_id_of(self.path)
        self.frames = [
            Frame(unnamed(ON_THE_NODE, at), binary=ON_THE_NODE, build_id=self.build_id, offset=at)
            for at in offsets
        ]
        self.profile = Profile("p", "n", [interval(0, {stack(each): 1 for each in self.frames})])
        self.file = folder / "p.oncpu.pb.gz"
        write_profile(self.profile, self.file)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def resolved(profile, *places):
    with Resolver(DebugFileFinder(places, (), elf_reader), pytest.fail) as resolver:
        return [each.frames for each in resolver.resolve(profile).intervals[0].counts]


def by_addr2line(path, address):
    words = run("addr2line", "-f", "-i", "-e", path, address)
    return re.findall(r"(.+)\n(.+):(\d+)", words)


@pytest.mark.parametrize("flags", [[], ["-gdwarf-4", "-no-pie"], ["-Wl,-z,noseparate-code"]])
@pytest.mark.parametrize("given", ["path", "debug"])
def test_every_instruction_gets_the_frames_that_addr2line_gives(tmp_path, flags, given):
    app = App(tmp_path, *flags)
    ours = [
        [(frame.name, frame.file, str(frame.line)) for frame in frames]
        for frames in resolved(app.profile, getattr(app, given))
    ]
    assert ours == [by_addr2line(app.path, address) for address in app.addresses]
    assert ["innermost", "middle", "outer"] in [[name for name, *_ in each] for each in ours]


def test_a_folder_is_searched_by_build_id_and_lines_are_shown_on_request(tmp_path):
    app = App(tmp_path)
    plain = fleetprof("report", app.file, "--format", "folded")
    named = fleetprof("report", app.file, "--format", "folded", "--symbols", app.debug.parent)
    lines = fleetprof("report", app.file, "--format", "folded", "--symbols", app.path, "--lines")
    assert "outer" not in plain.stdout
    assert "shop;outer;middle;innermost " in named.stdout and "+0x" not in named.stdout
    assert "shop;outer (app.c:10);middle (app.c:7);innermost (app.c:3) " in lines.stdout


def test_another_build_of_the_program_names_nothing(tmp_path):
    (tmp_path / "other").mkdir()
    app, other = App(tmp_path), App(tmp_path / "other", "-O1")
    assert resolved(app.profile, other.path) == [(frame,) for frame in app.frames]
    assert "none of the build IDs" in fleetprof("report", app.file, "--symbols", other.path).stderr


def test_a_version_1_profile_gets_no_line_for_the_start_of_a_function(tmp_path):
    app = App(tmp_path)
    frame = app.frames[0]._replace(name="outer")
    old = replace(app.profile, intervals=[interval(0, {stack(frame): 1})], exact_offsets=False)
    assert resolved(old, app.path) == [(frame,)]


def test_damaged_dwarf_costs_the_lines_and_keeps_the_names(tmp_path):
    app = App(tmp_path)
    (tmp_path / "noise").write_bytes(b"\x40\0\0\0" + b"\xff" * 64)
    run("objcopy", f"--update-section=.debug_info={tmp_path / 'noise'}", app.path)
    result = fleetprof("report", app.file, "--format", "folded", "--symbols", app.path, "--lines")
    assert result.stdout == f"shop;outer {len(app.frames)}\n"
    assert result.stderr.count("can't be read") == 1


def test_a_debug_file_is_fetched_from_a_bucket_once(tmp_path):
    app, asked = App(tmp_path), []
    stored = tmp_path / "bucket" / "buildid" / app.build_id / "debuginfo"
    stored.parent.mkdir(parents=True)
    shutil.copy(app.debug, stored)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path / "bucket")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        results = [fleetprof("report", app.file, "--debuginfod", url) for _ in range(2)]
        server.shutdown()
    assert all("innermost" in result.stdout for result in results)
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("path", "words"), [("no-such-file", "does not exist"), (Path(__file__), "not an ELF file")]
)
def test_symbols_that_cannot_be_used_are_bad_input(tmp_path, path, words):
    result = fleetprof("report", App(tmp_path).file, "--symbols", path)
    assert result.returncode == 2 and words in result.stderr
