"""`fleetprof plan --measure`: the trials, through the agent's own code on this host."""

import contextlib
import logging
import os
import platform
import time

from fleetprof.api import agent_pb2
from fleetprof.api.policy import parse_spec
from fleetprof.api.protocol import State
from fleetprof.errors import FleetprofError
from fleetprof.verdict.figures import ledger_of
from fleetprof.verdict.fitting import fixed_ns
from fleetprof_agent.control.recording import Recording
from fleetprof_agent.engine.options import Options
from fleetprof_client.planning.costs import THIS_HOST, Costs
from fleetprof_client.planning.trials import TRIALS, Observed, Trial, sampling_costs, staged

_RUN_S = 3.0


def measured(costs: Costs) -> Costs:
    """The costs that take minutes to measure stay as they are."""
    logging.getLogger("fleetprof_agent").addHandler(logging.NullHandler())
    source = f"measured just now, on {platform.node()} (Linux {platform.release()})"
    return costs.with_values(sampling_costs(_run_together()), THIS_HOST, source)


def _run_together() -> dict[Trial, Observed]:
    """The agent charges each policy what it would cost alone, so one recording does for all."""
    trials = {f"trial-{number}": trial for number, trial in enumerate(TRIALS)}
    one_cpu = {max(os.sched_getaffinity(0))}
    with contextlib.ExitStack() as cleanup:
        specs = {}
        for name, trial in trials.items():
            specs[name] = parse_spec(cleanup.enter_context(staged(trial, spinners=1)))
            os.sched_setaffinity(specs[name].target.pids[0], one_cpu)
        recording = Recording(specs, "", Options(speaks_for_node=False))
        try:
            recording.start()
            if all(policy.state == State.PROFILING for policy in recording.report.policies):
                time.sleep(_RUN_S)
        finally:
            cleanup.close()
            results = recording.stop()
    return {trial: _observed(trial, results[name].report) for name, trial in trials.items()}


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
