import os
import pickle
import random
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from fleetprof.coverage.stored import held_still, parse_name
from fleetprof.profiles.labels import process_labels
from fleetprof.profiles.model import Frame, Stack
from fleetprof.profiles.pprof import read_profile
from fleetprof_agent.store import compaction, merge_job
from fleetprof_agent.store.compaction import commit, plan_merges
from tests.support.cli import fleetprof
from tests.support.profiles import compact
from tests.support.store import HOUR, MINUTE, VAULT, at


def stored(bench, policy="p"):
    return [interval for path in bench.files(policy) for interval in read_profile(path).intervals]


def reported(bench):
    folded = fleetprof("report", "--format", "folded", bench.folder / "p").stdout
    return sum(int(line.rpartition(" ")[2]) for line in folded.splitlines())


def test_older_parts_are_coarser_and_every_sample_stays(bench):
    for minute in range(5 * 60):
        bench.sample({at(f"f{minute % 7}"): minute + 1, at("g", VAULT): 1}, seconds=MINUTE)
    before = bench.fetch(since_s=6 * HOUR)
    assert bench.merge()

    minutes = [each.duration_ns // (MINUTE * 10**9) for each in stored(bench)]
    assert minutes == [60] * 2 + [5] * 30 + [1] * 30
    after = bench.fetch(since_s=6 * HOUR)
    assert (after.profile, after.gaps) == (before.profile, before.gaps)
    assert after.counts.total() == 300 * 301 // 2 + 300
    assert not bench.merge()

    coarse = bench.fetch(since_s=4 * HOUR + 10 * MINUTE, to_age_s=4 * HOUR + 5 * MINUTE)
    assert (coarse.end.early_s, coarse.end.late_s, coarse.gaps) == (50 * MINUTE, 5 * MINUTE, [])
    bench.wait(4 * HOUR)
    bench.merge()
    assert len(bench.files()) == 5
    assert bench.fetch(since_s=10 * HOUR).profile == before.profile


def test_a_merge_keeps_rates_losses_and_gaps_apart(bench):
    for options in ({}, {}, {"hz": 97}, {"hz": 97, "map_full": 5}, {"hz": 97}, None, {"hz": 97}):
        bench.wait(10) if options is None else bench.sample({at("f"): 10}, **options)
    bench.wait(4 * HOUR)
    bench.merge()
    assert len(bench.files()) == 1
    assert [(i.frequency_hz, i.ledger.recorded, i.ledger.dropped) for i in stored(bench)] == [
        (19, 20, 0),
        (97, 10, 0),
        (97, 10, 5),
        (97, 10, 0),
        (97, 10, 0),
    ]
    gap = (4 * HOUR + 20, 4 * HOUR + 10, "NotProfiling")
    assert bench.fetch(since_s=4 * HOUR + 70, to_age_s=4 * HOUR).gaps == [gap]


KILLED_AT_A_STEP = """
import asyncio, os, signal, sys
from pathlib import Path
import pytest
from tests.support.store import Bench

bench = Bench(Path(sys.argv[1]), pytest.MonkeyPatch())
bench.wait(4 * 3600)
steps = iter(range(int(sys.argv[2])))

def fatal(call):
    def or_die(*args):
        if next(steps, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*args)
    return or_die

os.replace, os.unlink = fatal(os.replace), fatal(os.unlink)
bench.merge()
"""


@pytest.mark.parametrize(("steps", "files"), [(0, 3), (1, 4), (2, 3)])
def test_sigkill_in_the_middle_of_a_merge_counts_each_sample_once(bench, steps, files):
    for count in (1, 10, 100):
        bench.sample({at("f"): count})
    argv = [sys.executable, "-c", KILLED_AT_A_STEP, bench.folder.parent, str(steps)]
    assert subprocess.run(argv, check=False).returncode == -9
    assert len(bench.files()) == files
    assert reported(bench) == 111

    bench.wait(4 * HOUR)
    bench.restart()
    assert len(os.listdir(bench.folder / "p")) == (1 if steps else 3)
    answer = bench.fetch(since_s=5 * HOUR)
    assert (answer.counts.total(), answer.losses) == (111, [])


def test_a_merge_waits_for_whoever_is_reading_the_folder(bench, monkeypatch):
    monkeypatch.setattr(compaction, "_WAIT_FOR_READERS_S", 1)
    for _ in range(3):
        bench.sample({at("f"): 1})
    bench.wait(HOUR)
    with held_still(bench.folder / "p"):
        bench.merge()
    assert len(bench.files()) == 3
    bench.fetch(since_s=2 * HOUR)
    bench.merge()
    assert len(bench.files()) == 1


@pytest.mark.parametrize("damage", ["emptied", "flipped", "another policy's"])
def test_a_corrupt_file_costs_only_its_own_time(bench, damage):
    for count in (1, 10, 100):
        bench.sample({at("f"): count})
    bench.sample({at("secret"): 1000}, policy="q")
    path = bench.files()[1]
    content = bytearray(path.read_bytes())
    content[40] ^= 1
    path.write_bytes({"emptied": b"", "flipped": content}.get(damage, b""))
    if damage == "another policy's":
        shutil.copy(bench.files("q")[0], path)
    bench.wait(HOUR)
    for _ in ("as found", "after a merge and a restart"):
        answer = bench.fetch(since_s=2 * HOUR)
        assert answer.counts == {at("f"): 101}
        assert answer.losses == [(HOUR + 30, HOUR + 20, "Corrupt")]
        bench.merge()
        bench.restart()
    if damage == "flipped":
        report = fleetprof("report", bench.folder / "p")
        assert report.returncode == 0 and "10 s corrupt" in report.stderr
        assert "Missing:    PARTIAL" in report.stdout


def test_a_group_too_large_for_memory_is_merged_in_parts(bench, monkeypatch):
    monkeypatch.setattr(merge_job, "MAX_JOIN_BYTES", 200_000)
    for number in range(12):
        bench.sample({at(f"f{number}.{n}"): 1 for n in range(100)})
    bench.wait(HOUR)
    before = compact(stored(bench))
    [job] = plan_merges(bench.store, only_if_pressed=False)
    for merged in merge_job.merged(job):
        commit(bench.store, merged)
    assert 1 < len(bench.files()) < 12
    assert compact(stored(bench)) == before
    assert plan_merges(bench.store, only_if_pressed=False) == []


def test_a_merge_of_what_was_evicted_meanwhile_brings_nothing_back(bench):
    for _ in range(3):
        bench.sample({at("f"): 1})
    bench.wait(HOUR)
    [job] = plan_merges(bench.store, only_if_pressed=False)
    [merged] = merge_job.merged(job)
    bench.store.folders.max_bytes = 3 * 4096 + 1000
    bench.store.tidy()
    assert not commit(bench.store, merged)
    assert len(bench.files()) == 2


def test_a_nearly_full_window_merges_its_large_holders_sooner(bench):
    bench.max_bytes = 150 * 4096
    bench.restart()
    for number in range(120):
        interval = bench.interval({at("f"): 1})
        bench.store.add("p", interval)
        if number < 3:
            bench.store.add("small", interval)
        if number == 90:
            assert not bench.merge(since_merging_s=10 * MINUTE)
    assert bench.merge(since_merging_s=10 * MINUTE)
    assert Counter(parse_name(path.name).level for path in bench.files()) == {1: 3, 0: 30}
    assert len(bench.files("small")) == 3


SHORT_OF_MEMORY = """
import resource, sys
from fleetprof_agent.store import merge_job
from fleetprof_agent.worker import child_main
in_use = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
child_main.main(f"{merge_job.__name__}:run", in_use + (int(sys.argv[1]) << 20))
"""


def test_a_file_too_large_for_memory_is_not_taken_for_corrupt(bench):
    frames = [Frame(f"f{number}") for number in range(100)]
    chance = random.Random(1)
    stacks = {
        Stack(tuple(chance.sample(frames, 100)) * 5, process_labels("app", pid)): 1
        for pid in range(4000)
    }
    bench.sample(stacks)
    bench.sample({at("f"): 1})
    bench.wait(HOUR)
    work = pickle.dumps([plan_merges(bench.store, only_if_pressed=False)])

    def merge_in(megabytes):
        argv = [sys.executable, "-c", SHORT_OF_MEMORY, str(megabytes)]
        return subprocess.run(argv, input=work, stdout=subprocess.PIPE, check=True).stdout

    assert merge_in(1) == merge_in(10) == b""
    merged = pickle.loads(merge_in(320))
    assert (len(merged.sources), merged.corrupt) == (2, [])
