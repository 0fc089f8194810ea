"""One function for each kind of fault. It returns when the fault has had its effect and is over.

They run side by side, and none may wait for what only another's wait would end.
"""

import contextlib
import errno
import functools
import os
import shutil
import signal
import time

from fleetprof.errors import FleetprofError
from tests.faults.history import Span
from tests.faults.testbed import PATIENCE_S, POLICY, verdicts_of
from tests.support.waiting import wait_for

EDITED = ("edited-0", "edited-1", "edited-2")
_CLOCK_ERRORS_S = (90, 3600, 3 * 24 * 3600)


def _kill(pid):
    assert pid, "it had exited by itself"
    os.kill(pid, signal.SIGKILL)


def kill_agent(testbed, chance, lasts_s):
    agent, sampling = testbed.agent, testbed.history.sampling
    sampling[-1] = sampling[-1]._replace(end_s=time.monotonic())
    _kill(agent.pid)
    agent.kill()
    time.sleep(lasts_s / 2)
    if chance.random() < 0.5:  # Once more, as it starts.
        agent.launch()
        time.sleep(chance.uniform(0.3, 2.5))
        _kill(agent.pid)
        agent.kill()
    agent.launch()
    testbed.wait_until_sampling()


def kill_operator(testbed, _, lasts_s):
    _kill(testbed.operator.pid)
    testbed.operator.kill()
    time.sleep(lasts_s / 2)

    def has_started():
        # It exits if it starts with the API server away, and a kubelet would try again.
        with contextlib.suppress(FleetprofError):
            testbed.operator.start()
            return True
        return False

    wait_for(has_started, PATIENCE_S, "the operator to start")


def kill_api_server(testbed, _, lasts_s):
    _kill(testbed.cluster.process("api-server").pid)
    time.sleep(lasts_s / 2)
    testbed.cluster.restart_api_server()


def partition(testbed, _, lasts_s):
    """Between the agent and the operator. The status must lose its health before it ends."""

    def is_unknown():
        return verdicts_of(testbed.statuses[POLICY]).get("OverBudget", "").startswith("Unknown/")

    with testbed.tap.cut():
        time.sleep(lasts_s)
        wait_for(is_unknown, PATIENCE_S, "a silent agent's figures to turn Unknown")


def stall_watches(testbed, chance, lasts_s):
    """The watches that were stalled stay so: the operator has to find out by itself."""
    testbed.api.stall_new_watches = True
    testbed.api.stall_watches()
    try:
        policy = testbed.policy(name := f"unwatched-{chance.getrandbits(16)}", 19)
        testbed.persist(lambda: testbed.client.apply(policy))
        time.sleep(lasts_s)
        wait_for(
            lambda: testbed.statuses.get(name, {}).get("measuredAt"),
            PATIENCE_S,
            "the operator to find a policy that no watch told it of",
        )
        testbed.persist(lambda: testbed.client.delete(name))
    finally:
        testbed.api.stall_new_watches = False


def wrong_clock(testbed, chance, lasts_s):
    """It steps twice, and may stay wrong for the rest of the run."""
    errors_s = [sign * each for each in _CLOCK_ERRORS_S for sign in (1, -1)]
    testbed.set_agents_clock(chance.choice(errors_s))
    time.sleep(lasts_s)
    testbed.set_agents_clock(chance.choice((0, chance.choice(errors_s))))


def fill_disk(testbed, _, lasts_s):
    """A runaway log takes whatever room the agent makes. Then a backup keeps it from making any."""
    hog, started_s = testbed.disk / "hog", time.monotonic()
    refusals = len(testbed.agent.records("could not write a profile"))

    def has_refused_a_profile():
        if is_due := time.monotonic() >= started_s + lasts_s:
            for path in testbed.disk.glob("v1/profiles/*/*.stacks"):
                with contextlib.suppress(FileExistsError, FileNotFoundError):
                    os.link(path, hog / str(path.stat().st_ino))
        try:
            while log.write(bytes(1 << 20)):
                pass
        except OSError as error:
            assert error.errno == errno.ENOSPC
        return is_due and len(testbed.agent.records("could not write a profile")) > refusals

    hog.mkdir()
    try:
        with (hog / "log").open("wb", buffering=0) as log:
            wait_for(has_refused_a_profile, PATIENCE_S, "the agent to find its disk full")
    finally:
        shutil.rmtree(hog)
        testbed.history.disk_full.append(Span(started_s, time.monotonic()))


def fork_storm(testbed, _, lasts_s):
    """Hundreds of processes that live for a millisecond, among the main policy's targets."""
    script = f"for _ in $(seq {round(200 * lasts_s)}); do /bin/true; done"
    storms = [testbed.workloads.hold("app/storm", "sh", "-ec", script).go() for _ in range(2)]
    for storm in storms:
        storm.finish()


def edit(testbed, chance):
    """A random change. The main policy gets only those that end no open block and keep its rate."""
    name, client = chance.choice(EDITED), testbed.client
    collection = {"mode": chance.choice(("Aggregate", "Stream"))}
    match chance.randrange(5):
        case 0:
            return functools.partial(client.delete, name)
        case 1 | 2:
            hz, suspend = chance.choice((19, 97, 997)), chance.random() < 0.2
            policy = testbed.policy(name, hz, collection=collection, suspend=suspend)
        case _:
            collection["maxStacks"] = chance.choice((8192, 16384, 32768))
            policy = testbed.main_policy(collection=collection)
    return functools.partial(client.apply, policy)


def edit_storm(testbed, chance, lasts_s):
    for _ in range(round(10 + 10 * lasts_s)):
        testbed.persist(edit(testbed, chance))
        time.sleep(chance.uniform(0, 0.1))
