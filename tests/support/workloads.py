"""Workloads of known shape, run in a cgroup that belongs to one test."""

import contextlib
import functools
import os
import subprocess
import tempfile
import uuid
from pathlib import Path

from fleetprof_agent.system.cgroups import CgroupTree
from tests.support.cpu_time import CpuTime, stolen_so_far_s
from tools.kernels import prebuilt

SOURCES = Path(__file__).parents[1] / "workloads"
_FLAGS = ("-O1", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls", "-pthread")


@functools.cache
def _build_folder():
    return tempfile.TemporaryDirectory(prefix="fleetprof-workloads-")


@functools.cache
def built(name, *flags):
    output = Path(tempfile.mkdtemp(dir=_build_folder().name), name)
    source = SOURCES / f"{name}.c"
    key = prebuilt.key_of(name, source.read_bytes(), *_FLAGS, *flags)
    if program := prebuilt.read(key):
        output.write_bytes(program)
        output.chmod(0o755)
    else:
        subprocess.run(["gcc", *_FLAGS, *flags, "-o", output, source], check=True)
        prebuilt.write(key, output.read_bytes())
    return str(output)


class Workload:
    """A process that exists at once, and becomes the program on `go`."""

    def __init__(self, argv):
        gate = ["sh", "-c", 'read go && exec "$@"', "sh"]
        self._process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *gate, *map(str, argv)], stdin=subprocess.PIPE
        )
        self.pid = self._process.pid

    def go(self):
        self._stolen_before_s = stolen_so_far_s()
        self._process.stdin.write(b"\n")
        self._process.stdin.close()
        return self

    def finish(self):
        """Waits for the end, and returns the CPU seconds that the kernel charged to it."""
        _, status, usage = os.wait4(self.pid, 0)
        self._process.returncode = os.waitstatus_to_exitcode(status)
        return CpuTime(usage.ru_utime + usage.ru_stime, stolen_so_far_s() - self._stolen_before_s)

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()


class Workloads(contextlib.AbstractContextManager):
    """A cgroup, and whatever is started in it. All of it goes at the end."""

    def __init__(self):
        self.tree = CgroupTree.find()
        self.root = f"/fleetprof-test-{uuid.uuid4().hex[:8]}"
        self._workloads = []
        self.cgroup("")

    def __exit__(self, *_):
        for workload in self._workloads:
            workload.kill()
        (self.tree.folder(self.root) / "cgroup.kill").write_text("1")
        self.tree.dissolve(self.root)

    def path(self, name):
        return f"{self.root}/{name}".rstrip("/")

    def cgroup(self, name):
        self.tree.folder(self.path(name)).mkdir(parents=True, exist_ok=True)
        return self.path(name)

    def move(self, workload, name):
        (self.tree.folder(self.cgroup(name)) / "cgroup.procs").write_text(str(workload.pid))

    def hold(self, cgroup, *argv, cpu=None):
        workload = Workload(argv)
        self._workloads.append(workload)
        self.move(workload, cgroup)
        if cpu is not None:
            os.sched_setaffinity(workload.pid, {cpu})
        return workload

    def start(self, cgroup, *shape, cpu=None):
        """Runs tests/workloads/shapes.c with these arguments."""
        return self.hold(cgroup, built("shapes"), *shape, cpu=cpu).go()
