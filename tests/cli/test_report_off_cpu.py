import json
import re
import subprocess

import pytest

from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import write_profile
from tests.support.cli import fleetprof
from tests.support.profiles import MAIN, PRICE, START_NS, VFS_READ, blocked, checkout, stack
from tools.golang import find_go

MS = 10**6
ASLEEP = stack(PRICE, MAIN, state="sleeping")
ON_DISK = stack(VFS_READ, MAIN, state="uninterruptible")
QUEUED = stack(PRICE, MAIN, state="runnable")
COUNTS = {ASLEEP: 600 * MS, ON_DISK: 300 * MS, QUEUED: 100 * MS}


@pytest.fixture
def save(tmp_path):
    def saved(*intervals, name="checkout.offcpu.pb.gz"):
        write_profile(Profile("checkout", "worker-1", list(intervals)), tmp_path / name)
        return tmp_path / name

    return saved


def test_folded_counts_are_microseconds_and_end_in_the_state(save):
    result = fleetprof("report", save(blocked(0, COUNTS)), "--format", "folded")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "shop;main;price;[runnable] 100000",
        "shop;main;price;[sleeping] 600000",
        "shop;main;vfs_read;[uninterruptible] 300000",
    ]


def test_the_table_gives_states_thinning_and_the_code_that_blocked(save):
    path = save(blocked(0, COUNTS, one_in=4, short=7, thinned=51))
    text = fleetprof("report", path).stdout
    assert "Rate:       one in 4 blocks of 1ms or more" in text
    assert "1.000 s over all threads, 60% sleeping, 30% uninterruptible, 10% runnable" in text
    assert "10 recorded, 7 short, 51 thinned" in text
    document = json.loads(fleetprof("report", path, "--json").stdout)
    own = {row["name"]: row["self"] for row in document["functions"]}
    assert own == {"price": 700_000, "main": 300_000, "vfs_read": 0}
    assert document["offCPU"]["seconds"]["uninterruptible"] == 0.3


@pytest.mark.parametrize("layout", ["flamegraph", "svg"])
def test_a_flame_graph_shows_the_states_and_its_unit(save, layout):
    text = fleetprof("report", save(blocked(0, COUNTS)), "--format", layout).stdout
    assert all(word in text for word in ("[sleeping]", "[runnable]", "microseconds off-CPU"))


def test_speedscope_puts_each_block_where_it_was(save):
    interval = blocked(0, {ASLEEP: 60 * MS, QUEUED: 10 * MS}, one_in=2)
    interval.timeline = {
        ASLEEP: [(START_NS, 7, 20 * MS), (START_NS + 16 * MS, 7, 40 * MS)],
        QUEUED: [(START_NS + 10 * MS, 7, 10 * MS)],
    }
    document = json.loads(fleetprof("report", save(interval), "--format", "speedscope").stdout)
    whole, thread = document["profiles"]
    assert (whole["unit"], whole["endValue"]) == ("microseconds", 70_000)
    frames = document["shared"]["frames"]
    leaves = [frames[path[-1]]["name"] if path else None for path in thread["samples"]]
    assert leaves == ["[sleeping]", "[runnable]", None, "[sleeping]"]
    assert thread["weights"] == [10 * MS, 5 * MS, 1 * MS, 20 * MS]


def test_the_kinds_are_neither_added_up_nor_compared(save):
    off, on = save(blocked(0, COUNTS)), save(checkout().intervals[0], name="checkout.oncpu.pb.gz")
    for arguments, words in (((off.parent,), "each kind apart"), ((off, "--diff", on), "compare")):
        result = fleetprof("report", *arguments)
        assert result.returncode == 2 and words in result.stderr


def test_lost_blocks_are_refused_and_the_middle_of_a_long_one_is_not_empty(save):
    lossy = fleetprof("report", save(blocked(0, COUNTS, map_full=5)))
    assert lossy.returncode == 3 and "5 of 15 blocks" in lossy.stderr
    assert "offCPU.minBlock" in lossy.stderr
    middle = save(blocked(0, COUNTS, recorded=0))
    for more in ((), ("--diff", middle)):
        result = fleetprof("report", middle, *more)
        assert (result.returncode, result.stderr) == (0, "")


def test_pprof_opens_an_off_cpu_file_and_agrees_on_the_totals(save):
    path = save(blocked(0, COUNTS), blocked(1, {ASLEEP: 7_000 * MS}, one_in=3))

    def by_pprof(*flags):
        argv = ["env", "-u", "GOROOT", find_go(), "tool", "pprof", "-top", "-unit=us"]
        argv += ["-nodefraction=0", "-symbolize=none", *flags, path]
        text = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
        assert "Type: off_cpu" in text
        return {name: int(us) for us, name in re.findall(r"(?m)(\d+)us +\S+% +(\w+)$", text)}

    ours = json.loads(fleetprof("report", path, "--json").stdout)["functions"]
    assert by_pprof() == {row["name"]: row["total"] for row in ours}
    assert by_pprof("-tagfocus=state=runnable") == {"price": 100_000, "main": 100_000}
