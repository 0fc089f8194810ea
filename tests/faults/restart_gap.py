"""How long a restart of the agent leaves a running target unsampled, and what that time is.

    sudo .venv/bin/python -m tests.faults.restart_gap

The next agent starts as soon as the last has ended, so a kubelet's own time is not in it.
"""

import signal
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.engine import spec
from tests.support.live_node import Node
from tests.support.scripted_operator import ScriptedOperator
from tests.support.workloads import Workloads

ROUNDS = 5


def restart(node):
    """The seconds that the stop took, and those that the agent reports as lost."""
    time.sleep(2)
    began_s = time.monotonic()
    node.stop(signal.SIGTERM)
    stop_s = time.monotonic() - began_s
    node.start()
    node.wait_for_states(busy="Profiling")
    gaps = node.fetch("busy", since_s=time.monotonic() - began_s + 1).end.gaps
    return stop_s, sum(each.from_age_s - each.to_age_s for each in gaps)


def main():
    with (
        ScriptedOperator() as operator,
        Workloads() as workloads,
        tempfile.TemporaryDirectory() as folder,
    ):
        workloads.start("busy", "bursts")
        operator.assign(
            busy=spec(19, cgroups=[workloads.path("busy")], collection={"interval": "10s"})
        )
        node = Node(operator, workloads, Path(folder))
        try:
            node.wait_for_states(busy="Profiling")
            stops_s, gaps_s = zip(*(restart(node) for _ in range(ROUNDS)), strict=True)
        finally:
            node.stop(signal.SIGKILL)
    for name, values in (("from SIGTERM to the exit", stops_s), ("unsampled", gaps_s)):
        low, middle, high = min(values), statistics.median(values), max(values)
        print(f"{name}: {middle:.2f} s (median of {ROUNDS}, {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
