"""tests/workloads/sleepers.c and hung.c, and the off-CPU policies that watch them."""

import json
import re
import tempfile
import time
from pathlib import Path

from fleetprof.profiles.model import INCOMPLETE, FrameKind
from tests.support.engine import counts_of, names, spec
from tests.support.waiting import wait_for
from tests.support.workloads import built

WITHOUT_FRAME_POINTERS = ("-fomit-frame-pointer",)


def off_cpu_spec(min_block="1ms", both=False, more=None, **settings):
    profiles = ["OnCPU", "OffCPU"] if both else ["OffCPU"]
    more = {"profiles": profiles, "offCPU": {"minBlock": min_block}, **(more or {})}
    return spec(more=more, **settings)


class Sleeper:
    """It naps in `warm_up` until `go`."""

    def __init__(self, workloads, cgroup, *shape, cpu=None, flags=WITHOUT_FRAME_POINTERS):
        program = built("sleepers", *flags)
        folder = tempfile.mkdtemp(dir=Path(program).parent)  # It goes with the program.
        self._output, self._gate = (Path(folder, name) for name in ("output", "go"))
        argv = (program, self._output, self._gate, *shape)
        self.workload = workloads.hold(cgroup, *argv, cpu=cpu)
        self.pid = self.workload.pid

    def warm_up(self, engine, policy):
        self.workload.go()
        return self.wait_until_whole(engine, policy)

    def wait_until_whole(self, engine, policy):
        """Until its unwind tables are in the kernel."""

        def is_whole(stack):
            return (
                stack.pid == self.pid and "main" in names(stack) and INCOMPLETE not in stack.frames
            )

        engine.wait(lambda: any(map(is_whole, counts_of(engine.blocks[policy]))), "a whole stack")
        return self

    def go(self):
        self._gate.touch()
        return self

    def lines(self):
        return [json.loads(line) for line in self._output.read_text().split("\n")[:-1]]

    def finish(self):
        """What it measured of itself."""
        self.workload.finish()
        return self.lines()[0]


def hung_threads(pid):
    """The status in /proc of each thread that has named itself "stuck" and is asleep, by its ID."""
    found = {}
    for folder in Path(f"/proc/{pid}/task").iterdir():
        status = dict(re.findall(r"(\w+):\s(.*)", (folder / "status").read_text()))
        if (status["Name"], status["State"][0]) == ("stuck", "S"):
            found[int(folder.name)] = status
    return found


def hang(workloads, cgroup, threads, *argv):
    """Returns once so many threads of the command have hung."""
    workload = workloads.hold(cgroup, *argv).go()
    wait_for(lambda: len(hung_threads(workload.pid)) == threads, 120, "the threads to hang")
    return workload


def hung_program():
    return built("hung", *WITHOUT_FRAME_POINTERS)


def read_out(engine, *policies):
    """Waits until all that has happened so far is in these policies' profiles."""
    now_ns = time.time_ns()

    def has_passed(policy):
        intervals = engine.blocks[policy].intervals
        return intervals and intervals[-1].start_ns + intervals[-1].duration_ns > now_ns

    engine.wait(lambda: all(map(has_passed, policies)), "the next interval")


def blocked_ns(profile, function, state=None, pid=None):
    return sum(
        count
        for stack, count in counts_of(profile).items()
        if function in names(stack) and state in (None, stack.state) and pid in (None, stack.pid)
    )


def kernel_names(stack):
    return names(stack, FrameKind.KERNEL)
