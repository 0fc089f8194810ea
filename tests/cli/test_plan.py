import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import not_emulated
from tests.support.cli import fleetprof

ROOT = Path(__file__).parents[2]
FLEET = ("--nodes", 100, "--cores", 16, "--hz", 19, "--depth", 64)


def policies(path, **specs):
    head = {"apiVersion": "fleetprof.dev/v1alpha1", "kind": "ProfilingPolicy"}
    documents = (
        json.dumps({**head, "metadata": {"name": name}, "spec": {"target": {"all": True}, **spec}})
        for name, spec in specs.items()
    )
    path.write_text("\n---\n".join(documents))
    return path


def rows(text):
    return dict(re.findall(r"^ {2,4}(\w+(?: \w+)*) {2,}(.*)$", text, re.MULTILINE))


def test_100_nodes_of_16_cores_at_19_hz_on_a_laptop():
    """A pretended macOS, on which importing the agent fails."""
    script = (
        "import sys, pydantic.main, fleetprof_cli.main as cli, fleetprof.api.policy\n"
        "sys.platform = 'darwin'; sys.modules['fleetprof_agent'] = None; cli.main()"
    )

    def on_laptop(*arguments):
        argv = [sys.executable, "-c", script, "plan", *map(str, arguments)]
        return subprocess.run(argv, capture_output=True, text=True, check=False)

    result = on_laptop(*FLEET)
    assert (result.returncode, result.stderr) == (0, "")
    shown = rows(result.stdout)
    assert shown["Samples"] == "304/s a host, 30,400/s in all"
    assert shown["Raw"] == "156 kB/s a host, 15.6 MB/s in all"
    for label in ("CPU tax", "interrupt", "bpf", "agent", "fixed", "Slowdown", "Highest prime"):
        assert "another machine" in shown[label]
    assert "threefold" in result.stdout
    refused = on_laptop("--measure")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "needs Linux" in refused.stderr


def test_the_manual_shows_every_row_and_option():
    manual = (ROOT / "docs/cost.md").read_text()
    commands = (ROOT / "docs/reference/commands.md").read_text()
    options = commands.split("## fleetprof plan")[1].split("\n## ")[0]
    assert rows(manual).keys() == rows(fleetprof("plan", *FLEET).stdout).keys()
    for option in set(re.findall(r"--[a-z-]+", fleetprof("plan", "--help").stdout)) - {
        "--help",
        "--file",
    }:
        assert f"`{option}" in options


def test_json_gives_the_figures_unrounded_and_busy_time_scales_them():
    shares = ("--busy", "50%", "--target-share", "25%", "--frames", 16)
    whole, part = (json.loads(fleetprof("plan", *FLEET, *x, "--json").stdout) for x in ((), shares))
    assert whole["total"]["samplesPerSecond"] == {"host": 304, "fleet": 30_400}
    assert whole["total"]["rawBytesPerSecond"]["fleet"] == 15_564_800
    assert part["total"]["rawBytesPerSecond"]["host"] == 38 * 16 * 8
    interrupts = [each["total"]["cpuTax"]["interrupt"] for each in (whole, part)]
    assert interrupts[0] == pytest.approx(2 * interrupts[1])


def test_what_was_not_measured_is_called_an_estimate():
    now, later = (
        rows(fleetprof("plan", *arguments).stdout)
        for arguments in (("--unwinder", "framepointer"), ("--export", "OTLP"))
    )
    for label in ("Compressed", "CPU tax", "bpf", "Slowdown", "Highest prime"):
        assert ("scaled from pprof" in later[label]) == (label == "Compressed")
        assert "scaled from pprof" not in now[label]
        assert later[label].split()[0] != now[label].split()[0]


def test_the_unwinder_follows_the_policies(tmp_path):
    def heading(**specs):
        return fleetprof("plan", "-f", policies(tmp_path / "p.yaml", **specs)).stdout.split("\n")[0]

    by_pointers = {"sampling": {"unwind": "FramePointer"}}
    assert "FramePointer unwinding" in heading(a=by_pointers)
    assert "Dwarf unwinding" in heading(a=by_pointers, b={})


def test_a_budget_that_was_given_and_is_passed_is_flagged_with_the_rate_that_fits():
    over = fleetprof("plan", "--hz", 9973, "--budget", "0.5%")
    assert over.returncode == 3
    assert "OVER the budget of 0.5%" in over.stdout
    fitting = re.search(r"frequencyHz: (\d+) would fit", over.stderr)[1]
    assert fleetprof("plan", "--hz", fitting, "--budget", "0.5%").returncode == 0
    assert fleetprof("plan", "--hz", 9973).returncode == 0


def test_policies_from_several_files_are_planned_alone_and_together(tmp_path):
    first = policies(tmp_path / "a.yaml", a={}, off={"suspend": True})
    second = policies(tmp_path / "b.yaml", b={"collection": {"mode": "Stream"}})
    result = fleetprof("plan", "-f", first, "-f", second, "--json")
    document = json.loads(result.stdout)
    assert [(each["name"], each["mode"]) for each in document["policies"]] == [
        ("a", "Aggregate"),
        ("b", "Stream"),
    ]
    assert (
        document["total"]["cpuTax"]["interrupt"] == document["policies"][0]["cpuTax"]["interrupt"]
    )
    assert (result.returncode, "suspend: true" in result.stderr) == (0, True)
    text = fleetprof("plan", "-f", first, "-f", second).stdout
    assert "All 2 together, with 1 timer" in text
    assert "within the ceiling of 5%" in text


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--nodes", "0"], "--nodes"),
        (["--cores", "9" * 400], "--cores"),
        (["--hz", "10001"], "--hz: "),
        (["--depth", "0"], "--depth: "),
        (["--budget", "1"], "--budget: "),
        (["--busy", "0.5"], "--busy: '0.5' is not a percentage"),
        (["--target-share", "101%"], "at most 100%"),
        (["--export", "csv"], "--export"),
        (["-f", "missing.yaml"], "missing.yaml"),
        (["-f", "off.yaml", "--hz", "97"], "can't be combined with --hz"),
        (["-f", "off.yaml"], "every policy has suspend"),
        (["-f", "many.yaml"], "at most 32 policies"),
    ],
)
def test_bad_input_names_its_cause_with_exit_code_2(arguments, complaint, tmp_path):
    policies(tmp_path / "off.yaml", off={"suspend": True})
    policies(tmp_path / "many.yaml", **{f"p{n}": {} for n in range(33)})
    result = fleetprof("plan", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr


@pytest.mark.bpf
@not_emulated.TICK_COST
def test_measure_takes_costs_from_this_host_with_no_compiler(tmp_path):
    result = fleetprof(
        "plan", "--measure", "--mode", "Stream", "--json", env={"PATH": str(tmp_path)}
    )
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    here = {
        name: cost["value"]
        for name, cost in document["costs"].items()
        if cost["from"] == "this host"
    }
    assert {"tick_ns", "frame_ns", "new_stack_ns", "stream_agent_ns"} <= here.keys()
    assert "idle_ns_per_s" not in here
    assert here["tick_ns"] > 0
    assert document["total"]["cpuTax"]["interrupt"] == pytest.approx(19 * here["tick_ns"] / 1e9)


@pytest.mark.bpf
@pytest.mark.shares
def test_measure_without_privileges_says_what_is_missing():
    powerless = ("setpriv", "--bounding-set=-bpf,-perfmon,-sys_admin", "--inh-caps=-all")
    result = fleetprof("plan", "--measure", under=powerless)
    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot measure this host" in result.stderr
    assert "root" in result.stderr
