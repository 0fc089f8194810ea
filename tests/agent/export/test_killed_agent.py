"""The real agent on the real kernel, killed in an outage: the backends end up with its store."""

import contextlib
import signal
import subprocess
import time
from collections import Counter

import pytest

from fleetprof.coverage.stored import Stored, parse_name
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.pprof import read_profile
from tests.support.backends import Parca, Pyroscope
from tests.support.cli import FLEETPROF
from tests.support.engine import names, spec
from tests.support.export_rules import totals
from tests.support.exporting import config_file
from tests.support.receivers import BUSY, receiver
from tests.support.scripted_operator import ScriptedOperator
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.bpf, pytest.mark.shares]

TYPES = {ProfileKind.ON_CPU: "samples", ProfileKind.OFF_CPU: "off_cpu"}


@contextlib.contextmanager
def running_agent(operator, workloads, folder, config):
    argv = [
        *("setpriv", "--pdeathsig", "KILL", *FLEETPROF, "agent", "--node-name", "node"),
        *("--operator", f"127.0.0.1:{operator.port}", "--cgroup-root", workloads.root),
        *("--state-dir", folder / "state", "--metrics-address", "127.0.0.1:0"),
        *("--max-node-tax", "100%", "--export-config", config),
    ]
    with subprocess.Popen(argv) as agent:
        try:
            yield agent
        finally:
            agent.kill()


def stored_files(folder, policy):
    paths = (folder / "state/v1/profiles" / policy).glob("*")
    return [path for path in paths if isinstance(parse_name(path.name), Stored)]


def in_store(folder, policy):
    counts = Counter()
    for profile in map(read_profile, stored_files(folder, policy)):
        [interval] = profile.intervals
        for stack, count in interval.counts.items():
            counts[TYPES[profile.kind], interval.start_ns, stack.process, *names(stack)] += count
    return counts


def in_backend(far):
    counts = Counter()
    for profile in list(far.backend.written):
        for (process, frames), count in totals([profile], _process_and_frames).items():
            counts[profile.type, profile.start_ns, process, *frames] += count
    return +counts


def _process_and_frames(frames, labels):
    return labels.get("process") or labels.get("process.executable.name"), frames


def test_every_stored_sample_arrives_once_after_a_kill_in_an_outage(workloads, tmp_path):
    def wait_for_more_files(count):
        goal = len(stored_files(tmp_path, "first")) + count
        wait_for(lambda: len(stored_files(tmp_path, "first")) >= goal, 120, "stored profiles")

    workloads.start("app", "bursts")
    target = {"cgroups": [workloads.path("app")]}
    with (
        ScriptedOperator() as operator,
        receiver("pyroscope", backend=Pyroscope()) as pyroscope,
        receiver("otlp-grpc", backend=Parca()) as parca,
    ):
        receivers = pyroscope, parca
        chosen = (far.destination(timeout="2m") for far in receivers)
        config = config_file(tmp_path, *chosen, flushTimeout="2m")
        # The second has the same samples, and must not export them after the restart either.
        first = spec(more={"profiles": ["OnCPU", "OffCPU"], "priority": 1}, **target)
        operator.assign(first=first, second=spec(**target))

        with running_agent(operator, workloads, tmp_path, config) as agent:
            wait_for(lambda: all(len(far.profiles) >= 2 for far in receivers), 120, "exports")
            for far in receivers:
                far.fault = BUSY
            wait_for_more_files(6)
            agent.send_signal(signal.SIGKILL)
        killed_ns = time.time_ns()
        held_back = [in_store(tmp_path, "first") - in_backend(far) for far in receivers]

        with running_agent(operator, workloads, tmp_path, config) as agent:
            wait_for_more_files(2)
            so_far = in_store(tmp_path, "first")
            for far in receivers:
                far.fault = None
            wait_for(
                lambda: all(in_backend(far) >= so_far for far in receivers), 120, "catching up"
            )
            agent.terminate()
            assert agent.wait() == 0

    assert all({kind for kind, *_ in each} == {"samples", "off_cpu"} for each in held_back)
    assert in_store(tmp_path, "second")
    assert in_backend(pyroscope) == in_backend(parca) == in_store(tmp_path, "first")
    after_the_kill = [each for each in pyroscope.profiles if each.start_ns > killed_ns]
    assert min(after_the_kill, key=lambda each: each.start_ns).labels.get("lossy") == "true"
