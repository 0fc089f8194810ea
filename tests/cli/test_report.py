import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fleetprof.profiles.model import INCOMPLETE, Frame, Profile
from fleetprof.profiles.pprof import write_profile
from tests.support.profiles import MAIN, PRICE, checkout, interval, stack, streamed

ROOT = Path(__file__).parents[2]


@pytest.fixture
def report(tmp_path):
    def report(*args, **options):
        argv = [sys.executable, "-m", "fleetprof_cli", "report", *args]
        return subprocess.run(
            argv, cwd=tmp_path, encoding="utf-8", capture_output=True, check=False, **options
        )

    return report


@pytest.fixture
def save(tmp_path):
    def save(name, *intervals, policy="checkout"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_profile(Profile(policy, "worker-1", list(intervals)), tmp_path / name)
        return name

    save("sound.pb.gz", checkout().intervals[0])
    save("lossy.pb.gz", *checkout().intervals)
    return save


def test_the_table_is_what_the_manual_shows(save, report):
    manual = (ROOT / "docs/reading-profiles.md").read_text()
    shown = re.search(r"\$ fleetprof report checkout.oncpu.pb.gz\n(.*?)```", manual, re.DOTALL)[1]
    result = report("sound.pb.gz")
    assert (result.returncode, result.stdout, result.stderr) == (0, shown, "")


def test_folded_stacks_start_with_the_process_and_count_samples(save, report):
    result = report("sound.pb.gz", "--format", "folded")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "shop;[incomplete];libc.so.6+0x2724a 5",
        "shop;[truncated];price;price 15",
        "shop;libc.so.6+0x2724a;main;price 120",
        "shop;libc.so.6+0x2724a;main;vfs_read 50",
    ]


def test_json_has_the_ledger_and_counts_recursion_once(save, report):
    document = json.loads(report("sound.pb.gz", "--json", "--limit", "2").stdout)
    assert document["samples"] == {
        "ticks": 220,
        "filtered": 30,
        "recorded": 190,
        "truncated": 15,
        "incomplete": 5,
        "dropped": {"mapFull": 0, "bufferFull": 0, "missed": 0},
    }
    rows = [(row["name"], row["self"], row["total"]) for row in document["functions"]]
    assert rows == [("price", 135, 135), ("vfs_read", 50, 50)]
    assert (document["functionCount"], document["lossy"]) == (4, False)


def test_a_limit_says_how_many_rows_it_hid(save, report):
    assert report("sound.pb.gz", "--limit", "1").stdout.endswith("3 more; --limit 0 shows all\n")
    assert "main" in report("sound.pb.gz", "--limit", "0").stdout


def test_a_stack_with_no_frame_still_counts(save, report):
    name = save("bare.pb.gz", interval(0, {stack(INCOMPLETE): 1, stack(MAIN): 3}))
    rows = json.loads(report(name, "--json").stdout)["functions"]
    assert {row["name"]: row["selfShare"] for row in rows} == {"main": 0.75, "[incomplete]": 0.25}


@pytest.mark.parametrize("layout", ["top", "folded"])
def test_a_lossy_profile_is_refused_even_among_sound_ones(layout, save, report, tmp_path):
    result = report("sound.pb.gz", "lossy.pb.gz", "--format", layout, "-o", "out")
    assert (result.returncode, result.stdout) == (3, "")
    for part in ("70 of 1,350", "5.19%", "mapFull 60", "missed 3", "maxStacks", "--allow-lossy"):
        assert part in result.stderr
    assert not (tmp_path / "out").exists()


def test_one_drop_in_a_billion_is_refused_and_not_called_zero(save, report):
    result = report(save("one.pb.gz", interval(0, {stack(MAIN): 10**9}, missed=1)))
    assert result.returncode == 3
    assert "(0.0000001%)" in result.stderr


def test_allow_lossy_marks_every_format(save, report):
    top, folded, as_json = (
        report("lossy.pb.gz", "--allow-lossy", *args)
        for args in ([], ["--format", "folded"], ["--json"])
    )
    assert "LOSSY: 70 of 1,160 samples (6.03%)" in top.stdout
    assert "[dropped];[mapFull] 60\n" in folded.stdout
    assert json.loads(as_json.stdout)["lossy"]
    for result in (top, folded, as_json):
        assert result.returncode == 0
        assert "is lossy" in result.stderr


def test_skip_lossy_leaves_intervals_out_and_says_how_much(save, report):
    result = report("lossy.pb.gz", "--skip-lossy", "--format", "folded")
    assert result.returncode == 0
    assert result.stdout == report("sound.pb.gz", "--format", "folded").stdout
    assert "1 of 3 intervals (10.0 s of 30.0 s), with 900 recorded and 70 dropped" in result.stderr
    assert "Left out:   1 of 3" in report("lossy.pb.gz", "--skip-lossy").stdout


def test_skip_lossy_is_flagged_when_nothing_remains(save, report):
    result = report(save("all.pb.gz", *checkout().intervals[1:]), "--skip-lossy")
    assert (result.returncode, result.stdout) == (3, "")
    assert "leaves no samples" in result.stderr


def test_equal_cpu_time_at_different_rates_weighs_the_same(save, report):
    slow = save("slow.pb.gz", interval(0, {stack(MAIN): 190}, 19))
    fast = save("fast.pb.gz", interval(1, {stack(PRICE): 9970}, 997))
    result = report(slow, fast, "--format", "folded")
    assert result.stdout == "shop;main 9970\nshop;price 9970\n"
    assert "as samples at 997 Hz" in result.stderr


def test_a_folder_is_searched_and_no_file_counts_twice(save, report, tmp_path):
    one = {stack(MAIN): 1}
    first = save("state/a/1.oncpu.pb.gz", interval(0, one), policy="a")
    save("state/b/2.oncpu.pb.gz", interval(1, one), policy="b")
    (tmp_path / "state/a.status.json").write_text("{}")
    os.mkfifo(tmp_path / "state/pipe.pb.gz")
    result = report("state", first, "--format", "folded")
    assert result.stdout == "shop;main 2\n"
    assert "policies a, b" in result.stderr


def test_it_reads_stdin_and_writes_a_file(save, report, tmp_path):
    with (tmp_path / "sound.pb.gz").open("rb") as stdin:
        result = report("-", "-o", "out", stdin=stdin)
    assert (result.returncode, result.stdout) == (0, "")
    assert (tmp_path / "out").read_text() == report("sound.pb.gz").stdout


@pytest.mark.parametrize(
    ("intervals", "args", "code", "cause"),
    [
        ([], [], 0, "no targets"),
        ([interval(0, {}, filtered=9)], [], 0, "weren't on a CPU"),
        ([interval(0, {}), interval(1, {}, buffer_full=9)], [], 3, "every one was lost"),
        (
            [interval(0, {}), interval(1, {}, buffer_full=9)],
            ["--skip-lossy"],
            3,
            "every one was lost",
        ),
        ([interval(0, {}, buffer_full=9)], ["--allow-lossy"], 0, "every one was lost"),
    ],
)
def test_an_empty_profile_gives_its_own_cause_and_no_other(
    intervals, args, code, cause, save, report
):
    advice = {
        "no targets": "target exists",
        "weren't on a CPU": "OffCPU",
        "every one was lost": "bufferPages",
    }
    result = report(save("idle.pb.gz", *intervals), *args)
    assert result.returncode == code
    assert [each for each in advice if each in result.stderr] == [cause]
    assert [each for each in advice.values() if each in result.stderr] == [advice[cause]]


def test_a_sample_with_a_timestamp_counts_like_any_other(save, report):
    name = save(
        "stream.pb.gz", streamed(0, {stack(MAIN): [(1, 7), (2, 8)]}), interval(1, {stack(MAIN): 3})
    )
    assert report(name, "--format", "folded").stdout == "shop;main 5\n"


def test_hostile_names_stay_text_and_one_frame(save, report):
    names = ["a;b", "c\nd 9", "\x1b[2J\x9b", "[red]<script>", "\\xff", "\u202e\u2028", "", "größe"]
    counts = {stack(*map(Frame, names), process="#x;\r"): 1}
    name = save("odd.pb.gz", interval(0, counts), policy="\x1b]0;title\a")
    ascii_locale = {**os.environ, "LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    folded, top = (report(name, "--format", f, env=ascii_locale).stdout for f in ("folded", "top"))
    assert folded == (
        r"\x23x\x3b\r;größe;[unnamed];\u202e\u2028;\xff;[red]<script>;\x1b[2J\x9b;c\nd 9;a\x3bb 1"
        "\n"
    )
    assert top.replace("\n", "").isprintable()
    assert "[red]<script>" in top
    rows = json.loads(report(name, "--json").stdout)["functions"]
    assert {row["name"] for row in rows} == set(names)


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["missing.pb.gz"], "missing.pb.gz: No such file"),
        (["empty"], "no profile"),
        ([__file__], "not a profile"),
        (["sound.pb.gz", "-o", "./sound.pb.gz"], "would overwrite"),
        (["sound.pb.gz", "-o", "nowhere/out"], "Cannot write nowhere/out"),
        (["sound.pb.gz", "--format", "folded", "--json"], "needs --format top"),
        (["lossy.pb.gz", "--allow-lossy", "--skip-lossy"], "choose one"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(args, complaint, save, report, tmp_path):
    (tmp_path / "empty").mkdir()
    result = report(*args)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert complaint in result.stderr


def test_the_header_tells_the_policys_tax_from_all_that_the_node_paid(save, report):
    own, whole = (interval(number, {stack(MAIN): 1}) for number in (0, 1))
    own.cpu_tax, whole.cpu_tax, whole.node_tax = 0.001, 0.0005, 0.039
    assert "at most 0.1% of a node for this policy\n" in report(save("a.pb.gz", own)).stdout
    both = report(save("b.pb.gz", own, whole)).stdout
    assert "at most 0.1% of a node for this policy, and 3.9% for all of fleetprof\n" in both
