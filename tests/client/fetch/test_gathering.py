"""What nodes answer, sound or not, and what becomes of it in files and reports."""

import gzip
import json
import os
import re
import stat
import time

import pytest
from click.testing import CliRunner

from fleetprof.api.reply import Missing
from fleetprof.errors import BadInputError
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.pprof import read_profile
from fleetprof.profiles.pprof_pb2 import Profile as Message
from fleetprof_cli.commands import report as report_command
from fleetprof_cli.printing.stderr import warn
from fleetprof_client.fetch.reply_reader import ReplyError
from fleetprof_client.outcomes import FlaggedError
from fleetprof_client.reporting.delivery import Delivery
from tests.support.profiles import MAIN, blocked, interval, stack
from tests.support.replies import content_of, gathered, in_pod, one_pod, reply_of

GONE = Missing("c", "LeftCluster", "it has left the cluster")
OFF_CPU = content_of(blocked(0, {stack(MAIN, state="sleeping"): 10**9}))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def delivery(output, layout=None, **flags):
    switches = dict.fromkeys(("as_json", "allow_lossy", "skip_lossy", "allow_partial"), False)
    return Delivery(
        layout,
        warn=warn,
        **({"output": output, "base_files": (), "limit": None} | switches | flags),
    )


def deliver(profile, output, **flags):
    delivery(output, **flags).deliver(profile, print)


def report(*arguments):
    return CliRunner().invoke(report_command.command, arguments, catch_exceptions=False).stdout


def test_a_file_holds_each_node_under_the_name_that_the_operator_gave(tmp_path):
    answers = {"b": one_pod("web-2", 970, frequency_hz=97), "a": one_pod("web-1", 190), "c": b""}
    deliver(gathered(answers), "out")
    assert stat.S_IMODE(os.stat("out").st_mode) == 0o600
    intervals = read_profile("out").intervals
    assert [(each.parts[0].node, each.frequency_hz) for each in intervals] == [("a", 19), ("b", 97)]
    assert report("out", "--format=folded") == "shop;main;price 1940\n"
    content = gzip.decompress((tmp_path / "out").read_bytes())
    assert b'{"version":2,' in content and b"calls-itself" not in content
    assert {b"a", b"b"} < set(Message.FromString(content).strings)


def test_a_partial_file_is_written_marked_and_refused_until_it_is_allowed(tmp_path):
    with pytest.raises(FlaggedError, match=r"c: it has left the cluster.* is in out"):
        deliver(gathered({"a": one_pod("web-1"), "c": GONE}), "out")
    content = gzip.decompress((tmp_path / "out").read_bytes())
    assert b"PARTIAL: c: it has left" in content
    assert b'{"version":3,' in content  # Which an earlier release refuses.
    for flags in ([], ["--skip-lossy"]):
        with pytest.raises(FlaggedError, match=r"partial.*--allow-partial"):
            report("out", *flags)
    for flag in ("--allow-partial", "--allow-lossy"):
        assert "Missing:    PARTIAL: c: it has left" in report("out", flag)
    page = report("out", "--allow-partial", "--format=flamegraph")
    assert '<div class="lossy"><dt>Missing</dt><dd>PARTIAL: c: ' in page
    for layout in ("svg", "speedscope"):
        assert "PARTIAL" in report("out", "--allow-partial", f"--format={layout}")
    document = json.loads(report("out", "--allow-partial", "--json"))
    assert (document["partial"], document["missing"][0]["reason"]) == (True, "LeftCluster")


@pytest.mark.parametrize(
    ("other", "mark", "enough"),
    [(GONE, "PARTIAL", "allow_partial"), (one_pod("web-2", missed=3), "LOSSY", "allow_lossy")],
    ids=["partial", "lossy"],
)
def test_a_refused_flame_graph_leaves_the_profile_and_the_old_page(tmp_path, other, mark, enough):
    profile, page = gathered({"a": one_pod("web-1"), "c": other}), tmp_path / "flame.html"
    page.write_text("yesterday's")
    with pytest.raises(FlaggedError) as refusal:
        deliver(profile, "flame.html")
    kept = re.search(r"is in (\S+),", str(refusal.value))[1]
    assert (read_profile(kept), page.read_text()) == (profile, "yesterday's")

    deliver(profile, "flame.html", **{enough: True})
    assert f"<dd>{mark}: " in page.read_text()
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir()} == {0o600}


def test_allowing_a_partial_profile_allows_no_drops():
    with pytest.raises(FlaggedError, match="lossy"):
        deliver(gathered({"a": one_pod("web-1", missed=1), "c": GONE}), "-", allow_partial=True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda: one_pod("web-2")[:-20], "is cut off"),
        (lambda: b"main;price 3\n", "is not a profile"),
        (lambda: gzip.compress(bytes(32 << 20)), "limit of 200-fold"),
        (lambda: OFF_CPU, "is an OffCPU profile"),
        (lambda: one_pod("web-2", 1 << 50, frequency_hz=10**6), "no node could have"),
        (lambda: content_of(*(interval(n, {}, n + 1) for n in range(300))), "no node could have"),
    ],
    ids=["cut", "foreign", "bomb", "kind", "huge", "rates"],
)
def test_a_bad_answer_costs_only_its_own_node(content, words):
    profile = gathered({"a": one_pod("web-1"), "b": content(), "c": one_pod("web-3")})
    [missing] = profile.coverage.missing
    assert (missing.node, missing.reason, words in missing.message) == ("b", "BadAnswer", True)
    assert profile.ledger.recorded == 200


def test_a_reply_that_breaks_off_keeps_the_nodes_before_it():
    whole = reply_of({"a": one_pod("web-1"), "b": one_pod("web-2")})
    profile = gathered(whole[:-40])
    assert profile.ledger.recorded == 100
    assert "1 node not heard from" in profile.coverage.missing[0].message
    with pytest.raises(ReplyError, match="cut off"):
        gathered(whole[:200])


def test_only_a_gap_that_lost_samples_makes_a_profile_partial():
    idle = {"from_age_s": 60, "to_age_s": 40, "reason": "NotProfiling"}
    lost = {"from_age_s": 30, "to_age_s": 18, "reason": "Evicted", "lost": True}
    coarse = {"gaps": [idle], "early_s": 290, "clock_ns": time.time_ns() + 3600 * 10**9}
    coverage = gathered({"a": (one_pod("web-1"), coarse)}).coverage
    assert not coverage.missing
    assert "290 s earlier" in str(coverage.notes) and "a: its clock" in str(coverage.notes)
    [missing] = gathered({"a": (one_pod("web-1"), {"gaps": [idle, lost]})}).coverage.missing
    assert missing[:2] == ("a", "Evicted") and "lacks 12 s" in missing.message


def test_a_node_s_words_and_numbers_stay_harmless(capsys):
    hostile = {"reason": "X", "message": "\x1b[2J<script>\n" + "x" * 10_000}
    odd = {"from_age_s": float("inf"), "to_age_s": float("nan"), "reason": "\x1b", "lost": True}
    answers = {
        "a": (one_pod("web-1"), {"notices": [hostile] * 50, "gaps": [odd], "late_s": 1e308}),
        "b": (b"", {"failure": hostile}),
    }
    deliver(gathered(answers), "-", layout="svg", allow_partial=True)
    out, error = capsys.readouterr()
    assert "<script>" not in out
    assert (out + error).replace("\n", "").isprintable() and len(error) < 2000


def test_nodes_that_a_tenant_may_not_name_are_counted():
    unnamed = Missing("", "NoAgent", "no agent is connected")
    [missing] = gathered(dict.fromkeys("xyz", unnamed)).coverage.missing
    assert missing.node == "[3 other nodes]"


def test_an_empty_off_cpu_profile_keeps_its_kind_and_says_what_was_asked(capsys):
    deliver(gathered({"a": b""}, ProfileKind.OFF_CPU, pod="web-9"), "out")
    assert read_profile("out").kind is ProfileKind.OFF_CPU
    assert "of pod web-9" in capsys.readouterr().err


def test_two_revisions_compare_by_the_replica(tmp_path):
    deliver(gathered({node: one_pod(node, 19) for node in "abc"}, revision="old"), "old")
    slower = content_of(interval(0, {in_pod("x"): 19, in_pod("x", MAIN): 19}))
    deliver(gathered({"a": slower}, revision="new"), "diff.json", base_files=("old",))
    document = json.loads((tmp_path / "diff.json").read_text())
    assert (document["baseCoresPerReplica"], document["coresPerReplica"]) == (0.1, 0.2)
    price = next(row for row in document["functions"] if row["name"] == "price")
    assert (price["baseSelfShare"], price["selfShare"]) == (1, 0.5)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.pb.gz", b"\x1f\x8b"),
        ("a.SVG", b"<svg"),
        ("a.folded", b"shop;main;price 100"),
        ("a.speedscope.json", b'{"$schema"'),
        ("a.txt", b"Policy:"),
    ],
)
def test_the_ending_chooses_the_format(tmp_path, name, start):
    deliver(gathered({"a": one_pod("web-1")}), name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        deliver(gathered({"a": one_pod("web-1")}), "pipe", layout="folded")
        assert reader.read() == b"shop;main;price 100\n"


@pytest.mark.parametrize(
    ("output", "flags", "words"),
    [
        ("nowhere/flame.html", {}, "its folder does not exist"),
        (".", {}, "it is a folder"),
        ("flame.png", {}, ".html or .svg"),
        ("flame.html", {"base_files": ("absent",)}, "Cannot read absent"),
        ("out.pb.gz", {"skip_lossy": True}, "keeps every interval"),
    ],
    ids=str,
)
def test_a_bad_output_is_refused_before_anything_is_fetched(output, flags, words):
    with pytest.raises(BadInputError, match=words):
        delivery(output, **flags)
