import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from fleetprof_agent.process import files
from fleetprof_agent.process.mappings import MAX_MAPPINGS, read_process
from fleetprof_agent.worker import client
from tests.support import fuse_server
from tests.support.puppet import compile_library, compile_puppet, descriptors_under
from tests.support.waiting import wait_for

PRIVATE = ("unshare", "--mount", "--propagation", "private")


def is_zombie(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")


@pytest.fixture
def no_map_files(monkeypatch):
    """Injects what an agent without CAP_SYS_ADMIN gets."""
    real_open = os.open

    def refuse(path, *args, **kwargs):
        if str(path).startswith("map_files/"):
            raise PermissionError
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(files.os, "open", refuse)


@pytest.fixture
def in_container(root, app, start, tmp_path):
    """A process whose `app` is another program than the host's."""
    other = compile_puppet(tmp_path / "other", "-DSUBJECT=in_the_container")
    return start(*PRIVATE, "sh", "-c", 'mount --bind "$0" "$1" && exec "$1"', other, app)


def test_an_image_covers_exactly_the_executable_mappings(app, start, binaries):
    puppet = start(app)
    image = read_process(puppet.pid, binaries)
    assert image.name == "app"
    for line in Path(f"/proc/{puppet.pid}/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        first, end = (int(bound, 16) for bound in span.split("-"))
        assert image.covers(first) == image.covers(end - 1) == ("x" in permissions), line


def test_an_image_is_bounded_however_much_a_process_maps(app, start, binaries):
    puppet = start(app)
    small = read_process(puppet.pid, binaries)
    for _ in range(MAX_MAPPINGS + 10):
        puppet.ask("map", app)
    large = read_process(puppet.pid, binaries, small)
    assert len(large.mappings) == MAX_MAPPINGS
    assert large.size_bytes > 100 * small.size_bytes


def test_a_process_that_is_gone_or_a_zombie_has_no_image(app, start, binaries):
    puppet = start(app)
    puppet.process.kill()
    wait_for(lambda: is_zombie(puppet.pid))
    assert read_process(puppet.pid, binaries) is None
    puppet.end()
    assert read_process(puppet.pid, binaries) is None


def test_a_process_whose_first_thread_has_ended_is_named(app, start, binaries, frame_at):
    puppet = start(app)
    puppet.ask("end-leader")
    wait_for(lambda: is_zombie(puppet.pid))
    assert frame_at(read_process(puppet.pid, binaries), puppet.address("subject")).name == "subject"


def test_a_process_is_named_after_it_and_its_file_are_gone(app, start, binaries, frame_at):
    puppet = start(app)
    address, image = puppet.address("subject"), read_process(puppet.pid, binaries)
    puppet.end()
    app.unlink()
    assert frame_at(image, address).name == "subject"


def test_a_replaced_file_is_named_from_what_is_mapped(root, app, start, binaries, frame_at):
    old = start(app)
    compile_puppet(app.with_name("new"), "-DSUBJECT=upgraded").replace(app)
    new = start(app)
    frames = [frame_at(read_process(p.pid, binaries), p.address("subject")) for p in (old, new)]
    assert [(f.name, f.binary) for f in frames] == [("subject", str(app)), ("upgraded", str(app))]


def test_a_file_overwritten_in_place_gives_no_wrong_name(app, start, binaries, frame_at):
    puppet = start(app)
    address, image = puppet.address("subject"), read_process(puppet.pid, binaries)
    puppet.end()
    shutil.copyfile(compile_puppet(app.with_name("new"), "-DSUBJECT=upgraded"), app)
    assert frame_at(image, address).name.startswith("app+0x")


def test_two_files_that_claim_one_build_id_keep_their_names(tmp_path, start, binaries, frame_at):
    for name in ("honest", "forger"):
        flags = (f"-DSUBJECT={name}", "-Wl,--build-id=0xfeedface")
        puppet = start(compile_puppet(tmp_path / name, *flags))
        frame = frame_at(read_process(puppet.pid, binaries), puppet.address("subject"))
        assert (frame.name, frame.build_id) == (name, "feedface")


@pytest.mark.parametrize("through_root", [False, True])
def test_a_containers_file_is_not_taken_for_the_hosts(
    in_container, through_root, app, start, binaries, frame_at, request
):
    if through_root:
        request.getfixturevalue("no_map_files")
    for puppet, expected in ((start(app), "subject"), (in_container, "in_the_container")):
        frame = frame_at(read_process(puppet.pid, binaries), puppet.address("subject"))
        assert (frame.name, frame.binary) == (expected, str(app))


def test_a_file_on_overlayfs_is_named_after_its_container_ends(
    root, app, tmp_path, start, binaries, frame_at
):
    script = """cd "$0" && mkdir layers merged && mount -t tmpfs none layers &&
        mkdir layers/upper layers/work lower && cp app lower &&
        mount -t overlay none -o lowerdir=lower,upperdir=layers/upper,workdir=layers/work merged &&
        exec merged/app"""
    puppet = start(*PRIVATE, "sh", "-c", script, tmp_path)
    address, image = puppet.address("subject"), read_process(puppet.pid, binaries)
    puppet.end()
    assert frame_at(image, address).name == "subject"


@pytest.mark.parametrize("impostor", ["file", "fifo", "link"])
def test_without_map_files_whatever_took_the_path_is_left_alone(
    no_map_files, impostor, app, start, binaries, frame_at, tmp_path
):
    puppet = start(app)
    other = compile_puppet(tmp_path / "other", "-DSUBJECT=impostor")
    app.unlink()
    listed_path = app.with_name("app (deleted)")
    if impostor == "fifo":
        os.mkfifo(listed_path)
    elif impostor == "link":
        listed_path.symlink_to(other)
    else:
        other.rename(listed_path)
    image = read_process(puppet.pid, binaries)
    assert descriptors_under(tmp_path) == []
    assert frame_at(image, puppet.address("subject")).name.startswith("app+0x")


def test_a_mapped_device_is_not_held(root, app, start, binaries, frame_at, tmp_path):
    os.mknod(tmp_path / "zero", 0o20600, os.stat("/dev/zero").st_rdev)
    puppet = start(app)
    address = puppet.address("map", tmp_path / "zero")
    if address == 2**64 - 1:
        pytest.skip("the temporary folder is mounted nodev")
    image = read_process(puppet.pid, binaries)
    assert image.covers(address)
    assert descriptors_under(tmp_path) == [str(app)]


def test_an_unloaded_library_is_kept_until_its_place_is_taken(
    app, start, binaries, frame_at, tmp_path
):
    puppet = start(app)
    puppet.ask("load", compile_library(tmp_path / "one.so", "void one(void) {}"))
    address = puppet.address("symbol", "one")
    loaded = read_process(puppet.pid, binaries)
    puppet.ask("unload")
    assert not read_process(puppet.pid, binaries).covers(address)
    unloaded = read_process(puppet.pid, binaries, loaded)
    assert frame_at(unloaded, address).name == "one"

    puppet.ask("load", compile_library(tmp_path / "two.so", "void two(void) {}"))
    assert puppet.address("symbol", "two") == address, "the loader chose another place"
    assert frame_at(read_process(puppet.pid, binaries, unloaded), address).name == "two"
    assert frame_at(loaded, address).name == "one"


def test_odd_paths_and_process_names_stay_text(app, start, binaries, frame_at):
    odd = app.rename(app.with_name(os.fsdecode(b"a\n0-1 r-xp 0 00:00 0 \xff;")))
    puppet = start(odd)
    puppet.ask("rename", b"\xfe) ;\x1b[2J")
    image = read_process(puppet.pid, binaries)
    assert image.name == "\\xfe) ;\x1b[2J"
    assert not image.covers(0)
    assert frame_at(image, puppet.address("subject")).binary.endswith(" 00:00 0 \\xff;")


@pytest.mark.parametrize("hangs", [False, True])
def test_a_fuse_server_that_hangs_holds_up_neither_sampling_nor_other_files(
    root, hangs, app, start, spawn, binaries, why_unnamed, frame_at, tmp_path, monkeypatch
):
    if not os.path.exists("/dev/fuse"):
        pytest.skip("this kernel has no FUSE")
    library = compile_library(tmp_path / "library.so", "void remote(void) {}")
    (tmp_path / "mount").mkdir()
    puppet = start(app)
    server = spawn(*PRIVATE, sys.executable, fuse_server.__file__, tmp_path / "mount", library)
    assert server.stdout.readline() == b"mounted\n"
    puppet.ask("load", f"/proc/{server.pid}/root{tmp_path}/mount/library.so")
    address = puppet.address("symbol", "remote")
    if hangs:
        server.send_signal(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        monkeypatch.setattr(client, "MAX_STALL_S", 1.5)

    image = read_process(puppet.pid, binaries)
    name = frame_at(image, address).name
    monkeypatch.undo()
    if hangs:
        assert name.startswith("library.so+0x")
        assert "did not answer" in why_unnamed(image, address).message
    else:
        assert name == "remote"
    assert descriptors_under(tmp_path / "mount") == []
    assert frame_at(image, puppet.address("subject")).name == "subject"
