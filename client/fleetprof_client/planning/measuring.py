"""`fleetprof plan --measure`: the trials, on this host."""

import contextlib
import os
import platform
from collections.abc import Callable, Mapping

from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec, parse_spec
from fleetprof.api.protocol import State
from fleetprof.errors import FleetprofError
from fleetprof.verdict.figures import ledger_of
from fleetprof.verdict.fitting import fixed_ns
from fleetprof_client.planning.costs import THIS_HOST, Costs
from fleetprof_client.planning.trials import TRIALS, Observed, Trial, sampling_costs, staged

_RUN_S = 3.0

Sample = Callable[
    [Mapping[str, PolicySpec], float, Callable[[], None]], Mapping[str, agent_pb2.PolicyReport]
]
"""Runs policies for so many seconds, makes the call, stops them, and gives their reports."""


def measured(costs: Costs, sample: Sample) -> Costs:
    """The costs that take minutes to measure stay as they are."""
    source = f"measured just now, on {platform.node()} (Linux {platform.release()})"
    return costs.with_values(sampling_costs(_run_together(sample)), THIS_HOST, source)


def _run_together(sample: Sample) -> dict[Trial, Observed]:
    """The agent charges each policy what it would cost alone, so one recording does for all."""
    trials = {f"trial-{number}": trial for number, trial in enumerate(TRIALS)}
    one_cpu = {max(os.sched_getaffinity(0))}
    with contextlib.ExitStack() as cleanup:
        specs = {}
        for name, trial in trials.items():
            specs[name] = parse_spec(cleanup.enter_context(staged(trial, spinners=1)))
            os.sched_setaffinity(specs[name].target.pids[0], one_cpu)
        reports = sample(specs, _RUN_S, cleanup.close)
    return {trial: _observed(trial, reports[name]) for name, trial in trials.items()}


def _observed(trial: Trial, report: agent_pb2.PolicyReport) -> Observed:
    # A depth that the kernel limits would have the arithmetic divide by frames never walked.
    if report.state != State.PROFILING or report.stack_depth < trial.frames:
        raise FleetprofError(f"cannot measure this host: {report.notices[0].message}")
    if not report.measurement.HasField("cost"):
        raise FleetprofError(
            "cannot measure this host: the cost of a tick gave no clean reading. "
            "Try again when it is quieter."
        )
    cost, ledger = report.measurement.cost, ledger_of(report.measurement)
    return Observed(
        report.measurement.window_ns / 1e9,
        ledger.ticks - ledger.missed,
        ledger.recorded,
        cost.interrupt_ns,
        cost.bpf_ns,
        cost.agent_work_ns + fixed_ns(report.measurement),
    )
