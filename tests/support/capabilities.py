"""Runs the real agent's code with just the capabilities that the chart gives it."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import yaml

from fleetprof.profiles.pprof import read_profile
from tests.support.chart import CHART
from tests.support.cli import FLEETPROF, fleetprof
from tests.support.engine import counts_of, names
from tests.support.scripted_operator import ScriptedOperator
from tests.support.settings import changed
from tests.support.sleepers import hung_program, hung_threads
from tests.support.waiting import wait_for
from tests.support.workloads import built

DEFAULTS = tuple(yaml.safe_load((CHART / "values.yaml").read_text())["agent"]["capabilities"])
PARANOIA = Path("/proc/sys/kernel/perf_event_paranoid")
_STRANGER = ("setpriv", "--reuid=4321", "--regid=4321", "--clear-groups", "--pdeathsig=keep")


def holding(capabilities):
    kept = "".join(f",+{name.lower()}" for name in capabilities)
    return ("setpriv", "--no-new-privs", "--inh-caps=-all", f"--bounding-set=-all{kept}")


def without(*capabilities):
    """SYS_ADMIN goes too, since it stands in for several."""
    assert set(capabilities) <= set(DEFAULTS)
    return [name for name in DEFAULTS if name not in (*capabilities, "SYS_ADMIN")]


@contextlib.contextmanager
def mainline_paranoia():
    """Under which PERFMON will do. Only in the guest is the sysctl ours to change."""
    if os.environ.get("FLEETPROF_GUEST"):
        with changed(PARANOIA, 2):
            yield
    elif int(PARANOIA.read_text()) > 2:
        pytest.skip("this kernel asks for SYS_ADMIN: kernel.perf_event_paranoid is above 2")
    else:
        yield


def held_by(status, field="CapPrm"):
    """The names of the capabilities in a status file of /proc."""
    mask = int(re.search(rf"^{field}:\s*(\w+)", status, re.MULTILINE)[1], 16)
    header = Path("/usr/include/linux/capability.h").read_text()
    numbers = re.findall(r"^#define CAP_(\w+)\s+(\d+)$", header, re.MULTILINE)
    return frozenset(name for name, number in numbers if mask >> int(number) & 1)


def start_a_stranger(workloads):
    """Another user's process that reads /dev/zero, from a private binary that is then deleted.

    The loader maps it as it would a library, so that /proc/PID/exe does not lead to it.
    """
    loader = re.search(r"/\S*/ld-linux\S*", Path("/proc/self/maps").read_text())[0]
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(shutil.copy(built("shapes"), folder))
        for path in (folder, binary):
            shutil.chown(path, 4321, 4321)
        binary.chmod(0o700)
        workload = workloads.hold("stranger", *_STRANGER, loader, binary, "kernel", 0, 600).go()
        wait_for(lambda: str(binary) in Path(f"/proc/{workload.pid}/maps").read_text(), 60)
    return workloads.path("stranger")


def hang_a_stranger(workloads):
    """Another user's deadlock, in mount and PID namespaces of its own. Returns its cgroup."""
    # Its program is on a filesystem that no other process sees.
    script = 'mount -t tmpfs none /mnt && cp "$0" /mnt && exec "$@" /mnt/hung deadlock'
    container = ("unshare", "--mount", "--pid", "--fork", "sh", "-c", script, hung_program())
    workloads.hold("hung", *container, *_STRANGER).go()
    members = workloads.tree.folder(workloads.path("hung")) / "cgroup.procs"
    wait_for(lambda: 3 in (len(hung_threads(pid)) for pid in members.read_text().split()), 60)
    return workloads.path("hung")


def record(cgroup, capabilities, out, duration="1s"):
    """The names of all the frames, and what `record` printed."""
    flags = ("--hz", 499, "--budget=100%", "--max-node-tax=100%", "--duration", duration)
    run = fleetprof("record", *flags, "--cgroup", cgroup, "--out", out, under=holding(capabilities))
    if run.returncode == 1:
        return set(), run.stderr
    counts = counts_of(read_profile(out / "profile.oncpu.pb.gz"))
    return {name for stack in counts for name in names(stack)}, run.stderr


class Agent(contextlib.AbstractContextManager):
    """`fleetprof agent`, started with these capabilities, and an operator of its own."""

    def __init__(self, capabilities, cgroup_root, folder):
        self.operator, self._log = ScriptedOperator(), folder / "log"
        argv = [
            *(*holding(capabilities), "--pdeathsig=KILL", *FLEETPROF, "agent", "--node-name=node"),
            *(f"--operator=127.0.0.1:{self.operator.port}", f"--cgroup-root={cgroup_root}"),
            *(f"--state-dir={folder}/state", "--metrics-address=127.0.0.1:0"),
            "--max-node-tax=100%",
        ]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(argv, stderr=log)

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self.operator.__exit__()

    def logged(self, field):
        def find():
            assert self._process.poll() is None, self._log.read_text()
            records = map(json.loads, self._log.read_text().split("\n")[:-1])
            return next((each[field] for each in records if field in each), None)

        return wait_for(find, 120, f"{field} in the log")

    def recorded(self, name):
        """Samples and blocks, in the policy's latest report."""
        policies = self.operator.report.policies if self.operator.report else ()
        reports = [each for each in policies if each.uid == name]
        return sum(cpu.recorded for each in reports for cpu in each.measurement.cpus)

    def statuses(self):
        """Of each of its threads, and of each child."""
        threads = list(Path(f"/proc/{self._process.pid}/task").iterdir())
        own, children = [], []
        for thread in threads:
            with contextlib.suppress(OSError):
                own.append((thread / "status").read_text())
                pids = (thread / "children").read_text().split()
                children += [Path(f"/proc/{pid}/status").read_text() for pid in pids]
        return own, children

    def why_not_live(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(f"http://127.0.0.1:{self.logged('metrics_address')[1]}/healthz").close()
        except urllib.error.HTTPError as refusal:
            return refusal.read().decode()
        return None
