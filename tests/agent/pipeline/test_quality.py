"""The quality in a node's status, for workloads whose flaws are known."""

import math
import shutil
import subprocess
from datetime import UTC, datetime

import pytest

from fleetprof.api.policy import parse_spec
from fleetprof.api.units import parse_percent
from fleetprof.verdict.node import node_entry
from fleetprof_agent.pipeline import writer
from fleetprof_agent.system.pacing import Pace
from tests.support import not_emulated
from tests.support.engine import LiveEngine, by_leaf, spec
from tests.support.workloads import built

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


def quality_in_status(data, report):
    entry = node_entry("n", parse_spec(data), report.generation, report, 0, datetime.now(UTC))
    return entry.quality


@not_emulated.TOO_BRIEF
def test_each_flaw_is_laid_at_its_own_binary_with_its_share(engine, workloads, tmp_path):
    stripped = shutil.copy(built("shapes"), tmp_path / "stripped")
    subprocess.run(["strip", stripped], check=True)
    frameless = shutil.copy(built("shapes", "-O2", "-fomit-frame-pointer"), tmp_path / "frameless")
    deep = shutil.copy(built("shapes"), tmp_path / "abyss")
    data = spec(kernel=False, all=True)
    data["sampling"]["unwind"] = "FramePointer"
    engine.apply(p=data)
    seconds = [
        workloads.hold("app", program, "deep", depth, cpu_s).go().finish()
        for program, depth, cpu_s in ((stripped, 3, 0.5), (frameless, 30, 0.3), (deep, 100, 0.2))
    ]
    report = engine.stop()["p"]

    quality = quality_in_status(data, report)
    expected = [each / sum(seconds) for each in seconds]
    blamed = {(each.binary, each.reason): parse_percent(each.share) for each in quality.culprits}
    assert blamed[str(frameless), "NoFramePointers"] == pytest.approx(expected[1], abs=0.06)
    assert blamed["abyss", "Truncated"] == pytest.approx(expected[2], abs=0.06)
    assert {reason for _, reason in blamed} == {"NoFramePointers", "Truncated", "NoSymbols"}
    assert parse_percent(quality.complete) == pytest.approx(expected[0], abs=0.06)
    assert sum(quality.stopped.values()) == report.measurement.incomplete

    frames = [
        "+0x" not in frame.name
        for stack in engine.counts("p").elements()
        for frame in stack.frames
        if frame.binary
    ]
    assert parse_percent(quality.named) == pytest.approx(sum(frames) / len(frames), abs=0.001)


def test_a_policy_without_samples_claims_no_quality(engine, workloads):
    data = spec(all=True)
    engine.apply(p=data)
    assert quality_in_status(data, engine.stop()["p"]) is None


def test_a_policy_that_waits_for_symbols_holds_up_no_other_and_is_told_why(workloads, monkeypatch):
    class NotForOne(Pace):
        def next_start(self, policies=(), reserve_s=0.0):
            return math.inf if set(policies) == {"waits"} else 0

    monkeypatch.setattr(writer, "_SYMBOL_WAIT_S", 1e5)
    for name in ("waits", "goes"):
        workloads.hold(name, built("shapes", f"-D{name}"), "bursts").go()
    with LiveEngine(workloads.root, preparation_pace=NotForOne()) as engine:
        engine.apply(waits=spec(kernel=False, cgroups=[workloads.path("waits")]))
        engine.wait(lambda: engine.report("waits").HasField("measurement"))
        engine.apply(goes=spec(kernel=False, cgroups=[workloads.path("goes")]))
        engine.wait(lambda: by_leaf(engine.counts("goes"))["leaf"] > 20)
        assert not engine.counts("waits")
        culprits = engine.stop(symbol_wait_s=0)["waits"].measurement.quality.culprits
    blamed = {each.reason for each in culprits if each.binary == built("shapes", "-Dwaits")}
    assert blamed == {"SymbolsOverBudget"}
