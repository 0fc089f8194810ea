import os
from collections import Counter
from importlib import resources

import pytest

from benchmarks.plan import rewritten
from fleetprof.api.policy import parse_spec
from fleetprof.errors import FleetprofError
from fleetprof.verdict.figures import ledger_of
from fleetprof_agent.control.recording import Recording
from fleetprof_agent.engine.options import Options
from fleetprof_client.planning import trials
from fleetprof_client.planning.costs import FILE_NAME, NAMES, stored_costs
from fleetprof_client.planning.trials import TRIALS, Observed, Trial, line, sampling_costs, staged
from tests.support.waiting import wait_for


def imagined_host(trial):
    """A fake whose costs are known. Something else takes 400 of its 1,000 ticks."""
    samples, streams = 0 if trial.filtered else 600, trial.mode == "Stream"
    bpf_ns = 1000 * 150 + samples * (900 + 70 * trial.frames + 300 * streams)
    new_ns = 20_000 + 500 * trial.frames if trial.bits else 0
    return Observed(1, 1000, samples, 6e6, bpf_ns, 7e6 + samples * (new_ns + 2500 * streams))


def test_the_trials_tell_the_costs_apart():
    assert sampling_costs({trial: imagined_host(trial) for trial in TRIALS}) == pytest.approx(
        {
            "tick_ns": 6000,
            "filter_ns": 150,
            "sample_ns": 900,
            "frame_ns": 70,
            "new_stack_ns": 20_000,
            "new_frame_ns": 500,
            "stream_bpf_ns": 300,
            "stream_agent_ns": 2500,
        }
    )


def test_a_starved_trial_is_refused():
    with pytest.raises(FleetprofError, match="too busy"):
        sampling_costs({trial: imagined_host(trial)._replace(samples=3) for trial in TRIALS})


def test_noise_makes_no_cost_negative():
    assert line((10, 50), (20, 30)) == (40, 0)
    assert line((10, 5), (20, 40)) == (0, 2)


def test_every_stored_cost_names_its_source_and_the_file_is_as_the_benchmark_writes_it():
    costs = stored_costs()
    assert all(costs.sources[costs.origins[name]] for name in NAMES)
    text = resources.files("fleetprof_client.planning").joinpath(FILE_NAME).read_text()
    assert rewritten(text, costs) == text


def test_a_workload_that_cannot_start_says_why(monkeypatch, tmp_path):
    (tmp_path / "refused.py").write_text("raise SystemExit('cannot map code: Permission denied')")
    monkeypatch.setattr(trials.spinner, "__file__", str(tmp_path / "refused.py"))
    with pytest.raises(FleetprofError, match="Permission denied"), staged(Trial(), 1):
        pass


@pytest.mark.bpf
def test_the_workload_has_the_stacks_that_it_was_asked_for_and_ends_with_the_trial():
    with staged(Trial(frames=30, bits=3, interval="1s"), 1) as spec:
        spec["sampling"]["stackDepth"] = 64
        recording = Recording({"p": parse_spec(spec)}, "", Options(speaks_for_node=False))
        recording.start()
        try:
            wait_for(lambda: ledger_of(recording.report.policies[0].measurement).recorded > 200)
        finally:
            [profile] = recording.stop()["p"].profiles.values()
    stacks = Counter()
    for interval in profile.intervals:
        for stack, count in interval.counts.items():
            stacks[stack.frames[1:]] += count
    common = sorted(stacks, key=stacks.get)[-8:]
    assert {len(callers) for callers in common} == {29}
    assert all(stacks[callers] > profile.ledger.recorded / 40 for callers in common)
    assert sum(stacks[callers] for callers in common) > 0.9 * profile.ledger.recorded
    assert not os.path.exists(f"/proc/{spec['target']['pids'][0]}")
