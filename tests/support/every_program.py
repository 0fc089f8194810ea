"""As a program: has each of the full BPF programs do its work, or fails. For the guest."""

import os
import subprocess

from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.model import FrameKind
from fleetprof_agent.control.capabilities import drop_unneeded
from tests.support.emulation import accommodate
from tests.support.engine import LiveEngine, counts_of, names, spec
from tools import waiting

_WORK = """
import time
def work():
    for _ in range(200000): pass
def rest(): time.sleep(0.05)
while True: work(); rest()
"""


def _sample(pid):
    both = {"profiles": ["OnCPU", "OffCPU"]}
    pointers = spec(53, collection={"mode": "Stream"}, more=both, pids=[pid])
    pointers["sampling"]["unwind"] = "FramePointer"
    with LiveEngine(None, speaks_for_node=False) as engine:
        engine.apply(tables=spec(53, more=both, pids=[pid]), pointers=pointers)

        def seen(profile, function, whole):
            return any(
                names(stack, FrameKind.PYTHON) == [function, "<module>"]
                and (names(stack)[-1] == "_start") == whole
                for stack in counts_of(profile)
            )

        for profiles, function in ((engine.profiles, "work"), (engine.blocks, "rest")):
            for policy, whole in (("tables", True), ("pointers", False)):
                wanted = (profiles[policy], function, whole)
                engine.wait(lambda wanted=wanted: seen(*wanted), f"{function} in {policy}")
        hook = engine.sampler.collectors[ProfileKind.OFF_CPU].hook
        assert engine.snapshot.report.host.tick_cost_ns and hook.call_cost.of_each(0)


if __name__ == "__main__":
    drop_unneeded()
    accommodate()
    waiting.patience = 5
    with subprocess.Popen(["/usr/bin/python3", "-S", "-c", _WORK]) as workload:
        try:
            os.setpriority(os.PRIO_PROCESS, workload.pid, 19)
            _sample(workload.pid)
        finally:
            workload.kill()
