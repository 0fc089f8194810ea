"""Whether the daemons' memory and descriptors stay flat under light churn: `make soak`."""

import argparse
import itertools
import os
import random
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.faults.convergence import verdict
from tests.faults.injections import EDITED, edit
from tests.faults.testbed import KINDS, Testbed
from tests.support.engine import descriptors

_STEP_S = 1.0


class Use(NamedTuple):
    memory_mb: float
    descriptors: float
    threads: float


ALLOWED_GROWTH = Use(memory_mb=3.0, descriptors=2, threads=2)
"""From the middle third of a run to the last. In the first, caches and pools fill."""


def use_of(pid):
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().split("\n") if line
    )
    # Pages of files come and go with the machine's other needs.
    memory_kb = sum(int(status[key].split()[0]) for key in ("RssAnon", "VmSwap"))
    return Use(memory_kb * 1024 / 1e6, descriptors(pid), int(status["Threads"]))


def thirds(readings):
    """Of each third, the median of memory and the least of the rest, which follow the policies."""
    size = len(readings) // 3
    parts = (readings[:size], readings[size:-size], readings[-size:])
    columns = (zip(*part, strict=True) for part in parts)
    return [Use(statistics.median(mb), min(fds), min(threads)) for mb, fds, threads in columns]


def growing(readings):
    _, middle, last = thirds(readings)
    figures = zip(Use._fields, middle, last, ALLOWED_GROWTH, strict=True)
    return [name for name, before, after, allowed in figures if after - before > allowed]


def _churn(testbed, chance, step):
    script = "for _ in 1 2 3; do /bin/true; done; head -c 500k /dev/zero | cksum >/dev/null"
    cgroup = f"app/job-{step}"
    testbed.workloads.hold(cgroup, "sh", "-ec", script).go().finish()
    os.rmdir(testbed.workloads.tree.folder(testbed.workloads.path(cgroup)))
    if step % 60 == 0:  # So that every third has times with the same policies.
        testbed.client.apply(testbed.main_policy())
        for name in EDITED:
            testbed.client.delete(name)
    elif step % 5 == 0:
        testbed.persist(edit(testbed, chance))
    if step % 20 == 3:
        testbed.persist(lambda: testbed.fetch(chance.choice(KINDS), age_s=30))
    if step % 30 == 17:
        testbed.tap.hang_up()


def soak(duration_s, seed):
    """Prints the figures, and returns all that has gone wrong."""
    chance = random.Random(seed)
    with Testbed.built("--heartbeat=5s") as testbed:
        pids = {"agent": testbed.agent.pid, "operator": testbed.operator.pid}
        readings = {name: [] for name in pids}
        for step in itertools.count():
            _churn(testbed, chance, step)
            time.sleep(_STEP_S)
            for name, pid in pids.items():
                readings[name].append(use_of(pid))
            if step % 60 == 0:
                now = (f"{name} {_words(each[-1])}" for name, each in readings.items())
                print(f"{time.monotonic() - testbed.started_s:5.0f} s:", "; ".join(now), flush=True)
            if time.monotonic() > testbed.started_s + duration_s:
                break
        counts = len(testbed.history.answers), testbed.tap.connections - 1
        print(
            f"{step + 1} jobs, {step // 5 + 1} edits, {counts[0]} fetches, {counts[1]} reconnects"
        )
        wrong = []
        for name, each in readings.items():
            for third, use in zip(("first", "middle", "last"), thirds(each), strict=True):
                print(f"{name}, {third} third: {_words(use)}", flush=True)
            wrong += [f"the {name}'s {figure} grew" for figure in growing(each)]
        return wrong + verdict(testbed)


def _words(use):
    return f"{use.memory_mb:.1f} MB, {use.descriptors:g} descriptors, {use.threads:g} threads"


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.minutes < 1:
        parser.error("--minutes must be at least 1")
    wrong = soak(options.minutes * 60, options.seed)
    print(*(each[:3000] for each in wrong[:20]), "FAILED" if wrong else "flat", sep="\n")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
