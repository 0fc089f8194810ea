"""OffCPU as a user meets it: record, validate and plan."""

import json
import re
from pathlib import Path

import pytest

from fleetprof.api.units import parse_percent
from tests.support.cli import fleetprof
from tests.support.workloads import built

EXAMPLE = Path(__file__).parents[2] / "examples/slow-requests.yaml"


@pytest.mark.bpf
@pytest.mark.shares
def test_record_writes_both_kinds_and_report_finds_the_time_asleep(workloads, tmp_path):
    program, timed = built("sleepers"), tmp_path / "timed"
    flags = ("--profiles", "OnCPU,OffCPU", "--min-block", "2ms", "--budget", "100%")
    flags += ("--max-node-tax", "100%")
    command = (program, timed, program, "naps", 20, 10_000)
    result = fleetprof(
        "record", *flags, "--cgroup-root", workloads.root, "-o", tmp_path, "--", *command
    )
    assert result.returncode == 0, result.stderr
    assert "at 19 Hz and for blocks of 2ms or more" in result.stderr
    assert fleetprof("report", tmp_path / "profile.oncpu.pb.gz").returncode == 0

    folded = fleetprof("report", tmp_path / "profile.offcpu.pb.gz", "--format", "folded").stdout
    lines = [line.rpartition(" ") for line in folded.splitlines()]
    asleep_us = sum(int(count) for stack, _, count in lines if "do_nanosleep" in stack)
    truth = json.loads(timed.read_text())
    assert asleep_us * 1000 == pytest.approx(truth["long_nap"] + truth["short_nap"], rel=0.05)

    status = json.loads((tmp_path / "profile.status.json").read_text())
    blocks, samples = status["offCPU"], status["samples"]
    outcomes = [blocks[name] for name in ("filtered", "short", "thinned", "recorded")]
    assert blocks["blocks"] == sum(outcomes) and blocks["recorded"] >= 40
    assert samples["ticks"] == samples["filtered"] + samples["recorded"]


@pytest.mark.bpf
@pytest.mark.shares
def test_quality_weighs_stacks_by_their_time_as_the_profile_does(workloads, tmp_path):
    flags = ("--profiles", "OffCPU", "--budget", "100%", "--max-node-tax", "100%")
    flags += ("--depth", "10")
    # Many short waits in a stack that is deeper than that, and a long one in a stack that is not.
    naps = (
        "import os, time\nfor _ in range(100): time.sleep(0.01)\nos.execlp('sleep', 'sleep', '1')"
    )
    command = ("/usr/bin/python3", "-Sc", naps)
    result = fleetprof(
        "record", *flags, "--cgroup-root", workloads.root, "-o", tmp_path, "--", *command
    )
    assert result.returncode in (0, 3), result.stderr  # A mere sleeper may be slowed by over 5%.

    folded = fleetprof("report", tmp_path / "profile.offcpu.pb.gz", "--format", "folded").stdout
    times = [(line, int(line.rpartition(" ")[2])) for line in folded.splitlines()]
    whole_us = sum(us for stack, us in times if not re.search("incomplete|truncated", stack))
    status = json.loads((tmp_path / "profile.status.json").read_text())
    complete = parse_percent(status["quality"]["complete"])
    assert complete == pytest.approx(whole_us / sum(us for _, us in times), abs=0.03)
    assert 0.2 < complete < 0.8
    # Before its exec, the command is fleetprof's own child, which waits to be let go.
    assert not re.search(r"^fleetprof;.*pipe_read", folded, re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--profiles", "Heap"), "--profiles: must be OnCPU or OffCPU"),
        (("--profiles", "OffCPU", "--min-block", "5"), "--min-block: must be a duration"),
        (("--off-cpu", "--profiles", "OnCPU"), "give only one of them"),
        (("--min-block", "5ms"), "add --profiles OffCPU"),
    ],
)
def test_bad_flags_are_named(flags, words):
    result = fleetprof("record", *flags, "--pid", 1)
    assert result.returncode == 2 and words in result.stderr


def test_validate_describes_it_and_plan_says_what_it_leaves_out(tmp_path):
    assert "blocks of 500us or more" in fleetprof("validate", EXAMPLE).stdout
    assert "its OffCPU is left out" in fleetprof("plan", "-f", EXAMPLE).stderr
    alone = tmp_path / "alone.yaml"
    alone.write_text(EXAMPLE.read_text().replace("OnCPU, ", ""))
    result = fleetprof("plan", "-f", alone)
    assert result.returncode == 2 and "no policy takes OnCPU" in result.stderr
