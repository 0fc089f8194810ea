"""A store that releases share: the last one, this one, and one that is still to come."""

import os
import subprocess
import sys

from fleetprof.profiles import pprof
from fleetprof.profiles.model import Frame, FrameKind
from fleetprof.profiles.packed import sections
from tests.support.cli import fleetprof
from tests.support.store import HOUR, at
from tools.last_release import release_source

LAST_RELEASE = """
import sys
from pathlib import Path
import pytest
from fleetprof_agent.window import store
from tests.support.window import Bench, at

assert Path(store.__file__).is_relative_to(Path.cwd())
wall_ns, boot_ns, count = map(int, sys.argv[2:])
restart, Bench.restart = Bench.restart, lambda _: None
bench = Bench(Path(sys.argv[1]), pytest.MonkeyPatch())
bench.wall_ns, bench.boot_ns = wall_ns, boot_ns
restart(bench)
for _ in range(3):
    bench.sample({at("old"): count})
bench.wait(4 * 3600)
bench.merge()
bench.sample({at("old"): count})
bench.window.close()
print(bench.fetch(since_s=20 * 3600).counts.total())
"""


def run_last_release(bench, count):
    """It stores four intervals and merges three. Returns how many samples it then finds."""
    bench.store.close()
    source = release_source()
    arguments = map(str, (bench.folder.parent, bench.wall_ns, bench.boot_ns, count))
    found = subprocess.check_output(
        [sys.executable, "-c", LAST_RELEASE, *arguments],
        cwd=source,
        env=os.environ | {"PYTHONPATH": f"{source}/common:{source}/node_agent"},
    )
    bench.wait(4 * HOUR + 40)
    bench.restart()
    return int(found)


def test_no_sample_is_lost_through_an_upgrade_a_rollback_and_an_upgrade(bench):
    assert run_last_release(bench, 1) == 4
    for _ in range(5):
        bench.sample({at("new"): 10})
    bench.wait(HOUR)
    assert bench.merge()
    bench.sample({at("new"): 10})
    ours = {path: path.read_bytes() for path in (bench.folder / "p").glob("*.stacks")}

    assert run_last_release(bench, 100) == 404
    assert len(ours) >= 2 and {path: path.read_bytes() for path in ours} == ours
    bench.merge()
    bench.restart()
    assert bench.fetch(since_s=20 * HOUR).counts == {at("old"): 404, at("new"): 60}
    folded = fleetprof("report", bench.folder / "p", "--format=folded", "--allow-partial").stdout
    assert folded.endswith("app;main;new 60\napp;main;old 404\n")


def test_a_file_of_a_later_release_outlives_merges_and_is_no_corruption(bench, monkeypatch):
    for _ in range(2):
        bench.sample({at("before"): 1})
    with monkeypatch.context() as patch:
        patch.setattr(sections, "VERSION", sections.VERSION + 1)
        bench.sample({at("later"): 10})
    for _ in range(2):
        bench.sample({at("after"): 1})
    path = bench.files()[2]
    content = path.read_bytes()
    bench.wait(4 * HOUR)
    bench.merge()
    bench.restart()

    answer = bench.fetch(since_s=4 * HOUR + 50, to_age_s=4 * HOUR)
    assert answer.counts == {at("before"): 2, at("after"): 2}
    assert answer.losses == [(4 * HOUR + 30, 4 * HOUR + 20, "NewerFormat")]
    assert (len(bench.files()), path.read_bytes()) == (3, content)
    refused = fleetprof("report", path)
    assert refused.returncode == 2 and "Upgrade fleetprof" in refused.stderr
    rest = fleetprof("report", path.parent, "--format=folded", "--allow-partial").stdout
    assert rest.startswith("[PARTIAL];[") and "need a newer fleetprof" in rest
    assert rest.endswith(" 0\napp;main;after 2\napp;main;before 2\n")


def test_a_kind_of_frame_or_label_from_a_later_release_is_kept(bench, tmp_path):
    ruby = Frame("Cart#total", FrameKind("ruby"), file="cart.rb", line=3)
    later = at("f").with_frames((ruby,)).labelled(route="/cart", thread_id=9)
    for _ in range(3):
        bench.sample({later: 2, at("f"): 1})
    bench.wait(HOUR)
    assert bench.merge()

    answer = bench.fetch(since_s=2 * HOUR)
    assert answer.counts == {later: 6, at("f"): 3}
    (tmp_path / "fetched").write_bytes(answer.content)
    assert '"kind": "ruby"' in fleetprof("report", tmp_path / "fetched", "--json").stdout
    assert "Cart#total" in fleetprof("report", tmp_path / "fetched", "--format=svg").stdout


def test_a_stored_folder_becomes_one_pprof_file_without_export_marks(bench, tmp_path):
    for _ in range(3):
        bench.sample({at("f").labelled(export="for a server"): 2})
    assert fleetprof("report", bench.folder / "p", "-o", tmp_path / "p.pb.gz").returncode == 0
    with open(tmp_path / "p.pb.gz", "rb") as file:
        [interval] = pprof.decode(file, "p").intervals
    assert interval.counts == bench.fetch().counts == {at("f"): 6}
