import os
import subprocess

import pytest

from fleetprof.profiles.pprof import read_profile
from fleetprof_cli.options.symbols import user_cache_dir
from tests.support.cli import fleetprof
from tests.support.debug_files import bucket, place, split
from tests.support.puppet import build_id_of

SPINNER = """
#include <time.h>
void spin(void) { for (volatile int i = 0; i < 1000000; i++); }
int main(void) { while (clock() < CLOCKS_PER_SEC / 2) spin(); }
"""


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--debuginfod", "ftp://x"), ("--max-cache-disk", "lots"), ("--debug-dir", "/no/such")],
)
def test_a_bad_value_is_refused_by_name(flag, value):
    result = fleetprof("record", flag, value)
    assert (result.returncode, flag in result.stderr) == (2, True)


@pytest.mark.bpf
@pytest.mark.shares
def test_record_asks_debuginfod_and_caches_for_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    program = tmp_path / "spinner"
    compiling = ["gcc", "-Wl,--build-id", "-o", program, "-x", "c", "-"]
    subprocess.run(compiling, input=SPINNER, text=True, check=True)
    place(split(program), tmp_path / f"bucket/buildid/{build_id_of(program)}/debuginfo")
    with bucket(tmp_path / "bucket") as server:
        flags = ("--hz", 199, "--budget", "100%", "--debuginfod", server.url, "-o", tmp_path)
        fleetprof("record", *flags, "--", program)
    intervals = read_profile(tmp_path / "profile.oncpu.pb.gz").intervals
    assert "spin" in {stack.frames[0].name for each in intervals for stack in each.counts}
    kinds = {name.partition("-v")[0] for name in os.listdir(tmp_path / "cache/fleetprof/tables")}
    assert kinds >= {"symbols", "debuginfod"}


def test_root_stays_out_of_another_users_cache(root, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert user_cache_dir() == tmp_path / ".cache/fleetprof/tables"
    os.chown(tmp_path, 1234, 1234)
    assert not user_cache_dir().is_relative_to(tmp_path)
