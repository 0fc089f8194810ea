import ctypes
import lzma
import os
import shutil
import subprocess
import threading

import pytest

from fleetprof.symbols import debuginfod
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.symbols import debug_files
from fleetprof_agent.symbols.debug_files import DebugSources
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.worker.disk import DiskCache
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.support.debug_files import bucket, by_build_id, place, split
from tests.support.puppet import build_id_of, compile_puppet
from tests.support.waiting import wait_for


class Namer:
    def __init__(self, cache=None, folders=(), urls=()):
        self.binaries = BinaryCache()
        scheduler = JobScheduler(self.binaries, disk=cache and DiskCache(cache))
        self.symbolizer = Symbolizer(scheduler, None, DebugSources(folders, urls))

    def meet(self, puppet):
        return read_process(puppet.pid, self.binaries), [], [puppet.address("subject")]

    def name(self, stack):
        """Of the function `subject`; None if it is known only by its offset."""
        wait_for(self.symbolizer.prepare([stack]).advance, 120)
        (frame,) = self.symbolizer.name(*stack, False, True)
        return frame.name if frame.is_named else None

    def problem(self, reason):
        return dict(self.symbolizer.problems()).get(reason)

    def why_unnamed(self, stack):
        image, _, (address,) = stack
        return self.symbolizer.why_unnamed(image.mapping_at(address).binary, "")


@pytest.fixture
def namer():
    made = []
    yield lambda **settings: made.append(Namer(**settings)) or made[-1]
    for each in made:
        each.symbolizer.close()


@pytest.fixture(scope="module")
def built_static(tmp_path_factory):
    return compile_puppet(tmp_path_factory.mktemp("static") / "app", "-static", "-DSTATIC")


@pytest.fixture
def jail(root, built_static, tmp_path):
    """A root with nothing but /bin/app in it."""
    (tmp_path / "jail/bin").mkdir(parents=True)
    shutil.copy(built_static, tmp_path / "jail/bin/app")
    return tmp_path / "jail"


@pytest.mark.parametrize("where", ["bin", "bin/.debug", "usr/lib/debug/bin", "by build ID"])
def test_a_debug_file_is_found_in_the_processs_own_root(where, jail, start, namer):
    debug = split(jail / "bin/app", link=where != "by build ID")
    if where == "by build ID":
        # As packages do it: a link, which is absolute within the container.
        link = jail / "usr/lib/debug" / by_build_id(jail / "bin/app")
        link.parent.mkdir(parents=True)
        link.symlink_to("/bin/split/app.debug")
    else:
        place(debug, jail / where / debug.name)
    names, puppet = namer(), start("chroot", jail, "/bin/app")
    stack = names.meet(puppet)
    puppet.end()
    assert names.name(stack) == "subject"
    assert names.symbolizer.problems() == []


@pytest.mark.parametrize("trap", ["absolute link", "relative link", "fifo"])
def test_nothing_outside_the_root_is_read_and_nothing_blocks(trap, jail, start, namer, tmp_path):
    outside = place(split(jail / "bin/app", link=True), tmp_path / "app.debug")
    if trap == "fifo":
        os.mkfifo(jail / "bin/app.debug")
    else:
        (jail / "bin/app.debug").symlink_to(outside if "absolute" in trap else "../../app.debug")
        assert (jail / "bin/app.debug").is_file()
    names = namer()
    assert names.name(names.meet(start("chroot", jail, "/bin/app"))) is None


def test_one_containers_debug_file_does_not_name_anothers_frames(jail, start, namer, tmp_path):
    debug = split(jail / "bin/app")
    other = tmp_path / "other"
    (other / "bin").mkdir(parents=True)
    os.link(jail / "bin/app", other / "bin/app")
    debug.write_bytes(debug.read_bytes().replace(b"subject\0", b"FORGERY\0"))
    place(debug, jail / "usr/lib/debug" / by_build_id(jail / "bin/app"))
    names = namer(cache=tmp_path / "cache")
    stacks = [names.meet(start("chroot", each, "/bin/app")) for each in (jail, other)]
    assert [names.name(stack) for stack in stacks] == ["FORGERY", None]


def test_a_linked_file_with_another_checksum_is_passed_over(app, start, namer):
    debug = split(app, link=True)
    app.with_name("app.debug").write_bytes(debug.read_bytes().replace(b"subject\0", b"changed\0"))
    names = namer()
    stack = names.meet(start(app))
    assert names.name(stack) is None
    assert "checksum" in names.why_unnamed(stack).message
    place(debug, app.parent / ".debug/app.debug")
    names = namer()
    assert names.name(names.meet(start(app))) == "subject"


def test_a_binary_with_no_build_id_is_named_by_its_link(tmp_path, start, namer):
    program = compile_puppet(tmp_path / "app", "-Wl,--build-id=none", "-no-pie")
    names = namer(folders=(split(program, link=True).parent,))
    assert names.name(names.meet(start(program))) == "subject"


def test_a_hosts_folder_is_searched_again_later(app, start, namer, tmp_path, monkeypatch):
    monkeypatch.setattr(debug_files, "MISS_RETRY_S", 0)
    debug, path = split(app), tmp_path / "host" / by_build_id(app)
    place(compile_puppet(tmp_path / "other", "-DSUBJECT=another_build"), path)
    names = namer(folders=(tmp_path / "host",))
    stack = names.meet(start(app))
    assert names.name(stack) is None
    reason, message = names.why_unnamed(stack)
    assert (reason, "another build ID" in message) == ("DebugFileUnusable", True)
    place(debug, path)
    assert names.name(stack) == "subject"


def test_a_stripped_and_an_unstripped_copy_keep_their_own_tables(app, start, namer, tmp_path):
    stripped = shutil.copy(app, app.with_name("stripped"))
    split(stripped)
    for order in ((stripped, app), (app, stripped)):
        names = namer(cache=tmp_path / "cache")
        found = {path: names.name(names.meet(start(path))) for path in order}
        assert found == {app: "subject", stripped: None}


@pytest.fixture
def server(tmp_path):
    with bucket(tmp_path / "bucket") as server:
        server.put = lambda file, program: place(
            file, tmp_path / f"bucket/buildid/{build_id_of(program)}/debuginfo"
        )
        yield server


@pytest.fixture
def own_network(root):
    """For this thread and those that it starts: debuginfod listens on every address it has."""
    libc, clone_newnet = ctypes.CDLL(None), 0x40000000
    with open("/proc/thread-self/ns/net") as outside:
        assert libc.unshare(clone_newnet) == 0
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(outside.fileno(), clone_newnet) == 0


def test_debians_debuginfod_names_a_stripped_program(own_network, tmp_path, start, spawn, namer):
    if not shutil.which("debuginfod"):
        pytest.skip("debuginfod is not installed; run `tools/setup --with-qemu`")
    program = compile_puppet(tmp_path / "app", "-g")
    debug = split(program)
    # With no URLs in its environment, it asks no other server.
    spawn("env", "-i", shutil.which("debuginfod"), "-d:memory:", "-F", debug.parent)
    url = "http://127.0.0.1:8002"

    def has_indexed():
        with (tmp_path / "probe").open("wb") as file:
            try:
                return debuginfod.Debuginfod([url]).fetch(build_id_of(program), file, lambda: True)
            except debuginfod.DebuginfodError:
                return False

    wait_for(has_indexed, 120)
    names = namer(urls=(url,))
    assert names.name(names.meet(start(program))) == "subject"
    unknown = compile_puppet(tmp_path / "unknown", "-s", "-DSUBJECT=unknown")
    assert names.name(names.meet(start(unknown))) is None
    assert names.symbolizer.problems() == []


def test_a_bucket_is_asked_once_and_not_after_a_restart(app, start, namer, server, tmp_path):
    server.put(split(app), app)
    for _ in range(2):
        names = namer(cache=tmp_path / "cache", urls=(server.url,))
        for path in (app, shutil.copy(app, app.with_name(os.urandom(4).hex()))):
            assert names.name(names.meet(start(path))) == "subject"
    assert server.requests == [f"/buildid/{build_id_of(app)}/debuginfo"]


def test_debuginfod_is_off_unless_configured(app, start, namer, server, monkeypatch):
    monkeypatch.setenv("DEBUGINFOD_URLS", server.url)
    server.put(split(app), app)
    names = namer()
    assert (names.name(names.meet(start(app))), server.requests) == (None, [])


def test_a_reply_with_another_build_id_is_refused(app, start, namer, server, tmp_path):
    split(app)
    server.put(compile_puppet(tmp_path / "other", "-DSUBJECT=another_build"), app)
    names = namer(urls=(server.url,))
    stack = names.meet(start(app))
    assert names.name(stack) is None
    assert names.why_unnamed(stack).reason == "DebuginfodFailed"
    assert "not a debug file with that build ID" in names.problem("DebuginfodFailed")


def test_a_slow_server_holds_up_no_other_binary(app, start, namer, server):
    whole = shutil.copy(app, app.with_name("whole"))
    server.put(split(app), app)
    may_answer = threading.Event()
    server.fault = lambda handler: (may_answer.wait(120), super(type(handler), handler).do_GET())
    names = namer(urls=(server.url,))
    stack = names.meet(start(app))
    wait_for(lambda: names.symbolizer.prepare([stack]).advance() or server.requests, 120)
    assert not names.symbolizer.name(*stack, False, True)[0].is_named
    assert names.name(names.meet(start(whole))) == "subject"
    may_answer.set()
    assert names.name(stack) == "subject"


def test_mini_debug_info_names_a_stripped_program(app, start, namer):
    debug = split(app)
    subprocess.run(["objcopy", "--strip-debug", debug], check=True)
    debug.write_bytes(lzma.compress(debug.read_bytes()))
    subprocess.run(["objcopy", f"--add-section=.gnu_debugdata={debug}", app], check=True)
    names = namer()
    assert names.name(names.meet(start(app))) == "subject"
