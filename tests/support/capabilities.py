"""Runs the real agent's code with just the capabilities that the chart gives it."""

import shutil
import tempfile
from pathlib import Path

import yaml

from fleetprof.profiles.pprof import read_profile
from tests.support.chart import CHART
from tests.support.cli import fleetprof
from tests.support.rig import counts_of, names
from tests.support.waiting import wait_for
from tests.support.workloads import built

DEFAULTS = tuple(yaml.safe_load((CHART / "values.yaml").read_text())["agent"]["capabilities"])
_STRANGER = ("setpriv", "--reuid=4321", "--regid=4321", "--clear-groups", "--pdeathsig=keep")


def holding(capabilities):
    kept = "".join(f",+{name.lower()}" for name in capabilities)
    return ("setpriv", "--no-new-privs", "--inh-caps=-all", f"--bounding-set=-all{kept}")


def without(capability):
    assert capability in DEFAULTS
    return [name for name in DEFAULTS if name != capability]


def start_a_stranger(yard):
    """Another user's process that reads /dev/zero, from a private binary that is then deleted."""
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(shutil.copy(built("shapes"), folder))
        for path in (folder, binary):
            shutil.chown(path, 4321, 4321)
        binary.chmod(0o700)
        workload = yard.hold("stranger", *_STRANGER, binary, "kernel", 0, 600).go()
        wait_for(lambda: Path(f"/proc/{workload.pid}/exe").resolve() == binary, 60)
    return yard.path("stranger")


def record(cgroup, capabilities, out, duration="1s"):
    """The names of all the frames, and what `record` printed."""
    flags = ("--hz", 499, "--budget=100%", "--max-node-tax=100%", "--duration", duration)
    run = fleetprof("record", *flags, "--cgroup", cgroup, "--out", out, under=holding(capabilities))
    if run.returncode == 1:
        return set(), run.stderr
    counts = counts_of(read_profile(out / "profile.oncpu.pb.gz"))
    return {name for stack in counts for name in names(stack)}, run.stderr
