"""How an overview and its changes read."""

import io
import re

import pytest
from rich.console import Console

from fleetprof.api.agent_pb2 import CpuLedger
from fleetprof_cli.printing.stdout import styled
from fleetprof_client.overview.changes import change_lines, changes_between
from fleetprof_client.overview.layout import plain
from fleetprof_client.overview.text import overview_lines
from tests.support.overviews import ViewedFleet, slowed, stepped_down
from tests.support.scripted_agent import measurement

LONGEST = ".".join(["n" * 49] * 5) + "-end"


def lines(overview, limit=10, width=None):
    return [plain(line) for line in overview_lines(overview, limit, width)]


def rows(overview, **options):
    return [line.split() for line in lines(overview, **options)]


@pytest.fixture
def fleet():
    made = ViewedFleet("a", "b")
    made.apply(sampling={"frequencyHz": 997})
    made.report("a", "b", measurement=slowed(0.002, frequency_hz=997))
    return made


def test_each_figure_stands_beside_its_budget(fleet):
    assert ["p", "OK", "2/2", "0.1%/1%", "0.2%/5%", "0%/0%", "997/997"] in rows(fleet.overview())
    fleet.report("b", measurement=slowed(0.08, frequency_hz=997))
    assert ["b", "OverBudget", "0.1%/1%", "8%>5%", "0%/0%", "997/997"] in rows(fleet.overview())


def test_throttling_shows_both_rates_and_the_last_breach(fleet):
    fleet.report("b", **stepped_down(397))
    overview = fleet.overview(later_s=120)
    assert ["p", "Throttled", "2/2", "0.8%/1%", "1%/5%", "0%/0%", "397-997/997"] in rows(overview)
    text = "\n".join(lines(overview))
    assert "b samples at 397 Hz instead of 997 Hz" in text
    assert re.search(r"Last breach: 2026-01-05T09:59:5\dZ \(2 minutes ago\) on b, CPUTax", text)


def test_drops_are_told_by_cause_and_cpu_worst_first(fleet):
    lossy = measurement(recorded=7000, map_full=500, missed=1500)
    lossy.cpus.extend(CpuLedger(cpu=cpu, ticks=n, buffer_full=n) for cpu, n in ((2, 1), (3, 999)))
    fleet.report("b", measurement=lossy)
    told = lines(fleet.overview(), limit=2)
    assert "    Dropped 3,000 of 10,000: 1,500 missed, 1,000 bufferFull, 500 mapFull" in told
    assert "    CPU 1: 1,500 missed, 500 mapFull; CPU 3: 999 bufferFull; other CPUs: 1" in told


def test_a_policy_without_samples_says_why(fleet):
    assert "Ready" not in "".join(lines(fleet.overview()))
    fleet.report("a", "b", measurement=measurement(recorded=0))
    fleet.wait(300)
    fleet.report("a", "b", measurement=measurement(recorded=0))
    assert "No samples" in "".join(lines(fleet.overview()))


def test_a_large_fleet_is_cut_short_and_says_what_was_left_out():
    names = [f"n{number:03}" for number in range(200)]
    fleet = ViewedFleet(*names)
    fleet.apply()
    fleet.report(*names)
    fleet.report(*names[:25], tax=0.02)
    overview = fleet.overview("p")
    assert len(lines(overview)) < 40
    assert "  ... and 190 more, 15 of them flagged. --limit 0 shows all." in lines(overview)
    assert [row[0] for row in rows(overview, limit=None) if row[-1:] == ["19/19"]] == ["p", *names]


def test_the_longest_names_fit_80_columns_whole():
    fleet = ViewedFleet(LONGEST, "ip-10-120-200-117.eu-central-1.compute.internal", "a")
    policy = "p" * 60  # A simulated policy's name is also its UID, which can't be as long.
    fleet.apply(policy, sampling={"frequencyHz": 9973})
    fleet.report(*fleet.fleet.nodes, measurement=measurement(0.0123, map_full=1))
    fleet.report("a", **stepped_down(1999))
    for overview in (fleet.overview(), fleet.overview(policy)):
        narrow = lines(overview, width=80)
        assert max(map(len, narrow)) <= 80
        assert re.sub(r"\s", "", "".join(narrow)) == re.sub(r"\s", "", "".join(lines(overview)))
    assert [LONGEST, "OverBudget"] in [row[:2] for row in rows(fleet.overview())]


def test_whatever_is_in_a_status_stays_text_on_a_terminal(fleet):
    fleet.report("b", tax=0.02)
    [policy], nodes = fleet.objects()
    hostile = "[blink]x[/red] :smile: \x1b]0;title\x07\x9b2J\nfake row \u202e"
    for condition in policy["status"]["conditions"]:
        condition["message"] = condition["reason"] = hostile
    policy["status"]["summary"]["worstCPUTax"] = nodes[0]["status"]["agentVersion"] = hostile
    console = Console(file=io.StringIO(), force_terminal=True, width=500)
    console.print(styled(overview_lines(fleet.overview(objects=([policy], nodes)), None, None)))
    shown = re.sub(r"\x1b\[[0-9;]*m", "", console.file.getvalue())
    assert shown.replace("\n", "").isprintable()
    assert shown.count(r"[blink]x[/red] :smile: \x1b]0;title\x07\x9b2J\nfake row \u202e") == 5


def test_a_stream_tells_only_what_changed(fleet):
    def changes():
        nonlocal last
        before, last = last, fleet.overview()
        return [line for c in changes_between(before, last) for line in change_lines(c, last, 10)]

    last = fleet.overview()
    fleet.wait(300)
    fleet.report("a", "b", measurement=slowed(0.002, frequency_hz=997))
    assert changes() == []

    fleet.report("b", tax=0.02)
    policy, message, placement, node = changes()
    assert policy == "pp/p OverBudget tax=2%>1% slowdown=0.2%/5% drops=0%/0% hz=997/997"
    assert message.startswith("pp/p OverBudget (CPUTax): Over budget on 1 of 2 nodes.")
    assert placement == "pp/p node/b OverBudget tax=2%>1% slowdown=-/5% drops=0%/0% hz=997/997"
    assert node.startswith("node/b OverBudget")

    emptied = fleet.overview(objects=([], []))
    gone = [line for c in changes_between(last, emptied) for line in change_lines(c, emptied, 10)]
    assert gone == ["pp/p is gone", "node/b is gone", "node/a is gone"]
