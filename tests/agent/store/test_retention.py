import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fleetprof.coverage.stored import Stored
from fleetprof.profiles.pprof import read_profile, write_profile
from tests.support.cli import after, fleetprof
from tests.support.profiles import START_NS, checkout
from tests.support.store import HOUR, MINUTE, at

FIXTURES = Path(__file__).parents[2] / "common" / "profiles" / "fixtures"


def used_bytes(folder):
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in folder.rglob("*.stacks"))


def with_ceiling_of(bench, blocks):
    bench.max_bytes = blocks * 4096
    bench.restart()


def test_the_oldest_go_first_and_are_shown_as_evicted_also_after_a_restart(bench):
    with_ceiling_of(bench, 4)
    for number in range(6):
        bench.sample({at(f"f{number}"): 1})
        bench.restart()
    answer = bench.fetch()
    assert set(answer.counts) == {at("f3"), at("f4"), at("f5")}
    assert answer.gaps == [(HOUR, 60, "NotProfiling"), (60, 30, "Evicted")]
    assert bench.fetch(since_s=30).gaps == []


@pytest.mark.parametrize(
    "greedy",
    [lambda n: "big", lambda n: "team/big", lambda n: f"team/p{n}", lambda n: f"team{n}/p"],
    ids=["a cluster policy", "a tenant's policy", "a tenant's many policies", "many tenants"],
)
def test_nobody_can_push_out_a_modest_policy(bench, greedy):
    with_ceiling_of(bench, 40)
    for _ in range(15):
        bench.sample({at("f"): 1})
    for number in range(200):
        bench.sample({at("g"): 1}, policy=greedy(number), seconds=1)
        assert used_bytes(bench.folder) <= bench.max_bytes
    assert len(bench.files()) == 15
    assert len(os.listdir(bench.folder)) <= 40
    bench.restart()
    assert "Evicted" in [reason for _, _, reason in bench.fetch(greedy(0)).losses]


def test_a_tenant_with_many_policies_cannot_push_out_another(bench):
    with_ceiling_of(bench, 40)
    for _ in range(15):
        bench.sample({at("f"): 1}, policy="shop/p")
    for number in range(200):
        bench.sample({at("g"): 1}, policy=f"team/p{number % 8}", seconds=1)
    assert len(bench.files("shop_p")) == 15


def test_it_ages_out_with_nothing_new_written(bench):
    bench.sample({at("f"): 1})
    bench.wait(24 * HOUR - 20)
    bench.merge()
    assert bench.fetch(since_s=24 * HOUR).losses == []
    assert len(bench.files()) == 1
    bench.wait(10 * MINUTE)
    bench.merge()
    assert os.listdir(bench.folder) == []
    assert [reason for _, _, reason in bench.fetch(since_s=25 * HOUR).losses] == ["Expired"]


def test_a_policys_name_cannot_leave_the_folder(bench, tmp_path):
    for name in ("../escaped", "..", "/etc", "", "n" * 253):
        bench.sample({at("f"): 1}, policy=name)
    assert [path.parent.parent for path in tmp_path.rglob("*.stacks")] == [bench.folder] * 5
    assert {path.stat().st_mode & 0o077 for path in (bench.folder, *bench.folder.rglob("*"))} == {0}


def test_a_run_of_empty_intervals_is_one_file_and_no_gap(bench):
    for number in range(40):
        bench.sample({at("f"): 1} if number == 20 else {}, filtered=5)
    answer = bench.fetch(since_s=400)
    assert len(bench.files()) == 4
    assert (answer.gaps, answer.profile.ledger.filtered) == ([], 200)


def test_intervals_that_never_reached_the_store_are_a_loss(bench):
    bench.run()
    bench.sample({at("f"): 1})
    bench.wait(30)
    bench.sample({at("f"): 1})
    assert bench.fetch(since_s=50).gaps == [(40, 10, "Unwritten")]


@pytest.mark.parametrize("step_s", [-3 * 24 * HOUR, -15, 15, 3 * 24 * HOUR])
@pytest.mark.parametrize("when", ["within an interval", "while stopped", "there and back"])
def test_a_step_of_the_clock_moves_no_age(bench, step_s, when):
    bench.sample({at("before"): 1})
    bench.wall_ns += step_s * 10**9 if when == "there and back" else 0
    during = bench.interval({at("during"): 1})
    if when == "while stopped":
        bench.store.add("p", during)
    bench.wall_ns += (-step_s if when == "there and back" else step_s) * 10**9
    bench.restart() if when == "while stopped" else bench.store.add("p", during)
    bench.sample({at("after"): 1})
    bench.store.tidy()
    bench.restart()

    answer = bench.fetch(since_s=30)
    [interval] = answer.profile.intervals
    assert (interval.start_ns, interval.duration_ns) == (bench.wall_ns - 30 * 10**9, 30 * 10**9)
    assert (answer.counts.total(), answer.gaps, answer.end.early_s) == (3, [], 0)


def test_ages_hold_across_a_boot_a_step_and_a_merge(bench):
    bench.sample({at("f"): 1})
    bench.wall_ns += 5 * HOUR * 10**9
    bench.sample({at("f"): 1})
    bench.store.close()
    bench.wait(HOUR)
    bench.boot, bench.boot_ns = "second", 0
    bench.restart()
    bench.merge()
    assert len(bench.files()) == 1
    assert bench.fetch(since_s=HOUR + 20).gaps == [(HOUR, 0, "AgentStopped")]


def test_a_boot_with_the_clock_far_behind_keeps_the_order(bench):
    bench.sample({at("before"): 1})
    bench.boot, bench.boot_ns, bench.wall_ns = "second", 0, 10**12
    bench.restart()
    bench.sample({at("after"): 1})
    assert set(bench.fetch(since_s=9).counts) == {at("after")}


@pytest.mark.parametrize(
    "notes", ["", "[]", '{"version": 9}', '{"version":1,"clock":["b",1e99,0]}']
)
def test_unreadable_notes_and_stray_files_lose_no_profile(bench, caplog, notes):
    bench.sample({at("f"): 1})
    bench.folder.with_name("window.json").write_text(notes)
    for name in ("stray", "p/stray.pb.gz", "p/99999999T999999.000000Z_1us_0-9_1.oncpu.pb.gz"):
        (bench.folder / name).write_text("?")
    bench.restart()
    assert "unreadable" in caplog.text
    assert bench.fetch().counts == {at("f"): 1}


def test_the_first_releases_files_open_whole_in_every_profile_version(bench):
    shutil.rmtree(bench.folder.parent)
    folder = bench.folder / "checkout"
    folder.mkdir(parents=True)
    for number, start_ns in enumerate((START_NS, START_NS + 30 * 10**9, START_NS + 60 * 10**9)):
        profile, span = checkout(), (start_ns, start_ns + 30 * 10**9)
        path = folder / Stored(profile.kind, *span, number, number, suffix=".pb.gz").name
        for interval in profile.intervals:
            interval.start_ns += start_ns - START_NS
        write_profile(profile, path) if number else shutil.copy(FIXTURES / "version-1.pprof", path)
    report = ("report", "--allow-lossy", "--format", "folded", folder)
    before = fleetprof(*report).stdout
    bench.wait(HOUR)
    bench.restart()
    bench.merge()
    exact_offsets = [read_profile(path).exact_offsets for path in bench.files("checkout")]
    assert exact_offsets == [False, True, True]
    assert fleetprof(*report).stdout == before != ""
    answer = bench.fetch("checkout")
    assert answer.profile.ledger == sum([checkout().ledger] * 2, checkout().ledger)
    assert answer.gaps == [(HOUR - 90, 0, "Unrecorded")]


ON_A_FULL_DISK = """
import contextlib, json, os, sys
from pathlib import Path
import pytest
from tests.support.store import Bench, at

disk = Path(sys.argv[1])
bench, seen = Bench(disk, pytest.MonkeyPatch()), {}

def fill():
    with open(disk / "hog", "ab", buffering=0) as hog, contextlib.suppress(OSError):
        while True:
            hog.write(bytes(4096))

def sample(name, times, between=lambda: None):
    refused = 0
    for _ in range(times):
        between()
        try:
            bench.sample({at(name): 1})
        except OSError:
            refused += 1
    answer = bench.fetch()
    seen[name] = [refused, answer.counts[at(name)], answer.losses]

fill()
sample("with nothing to evict", 3)
bench.restart()
os.unlink(disk / "hog")
sample("with space again", 20)
fill()
sample("in the place of the old", 30)
sample("beside a runaway", 30, fill)
for path in bench.files():
    os.link(path, disk / path.name)  # Evicting it then frees nothing.
fill()
bench.restart()
bench.run()
bench.wait(7)
bench.restart()
seen["killed"] = bench.fetch().losses[-1]
print(json.dumps(seen))
"""


@pytest.mark.root
def test_on_a_full_disk_space_is_freed_and_the_rest_is_shown_as_lost(tmp_path):
    under = after(f"mount -t tmpfs -o size=256k tmpfs {tmp_path}")
    argv = [*under, sys.executable, "-c", ON_A_FULL_DISK, tmp_path]
    seen = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)
    assert seen["with nothing to evict"] == [3, 0, [[30, 0, "DiskFull"]]]
    assert seen["with space again"] == [0, 20, [[230, 200, "DiskFull"]]]
    refused, kept, losses = seen["in the place of the old"]
    assert refused == 0
    assert 10 <= kept <= 20
    assert losses == [[530, 10 * kept, "DiskFull"]]
    refused, kept, losses = seen["beside a runaway"]
    assert (refused, losses[-1][1:]) == (0, [10 * kept, "DiskFull"])
    assert kept >= 8, "it may take half of the store, and no more"
    assert seen["killed"] == [7, 0, "Interrupted"]
