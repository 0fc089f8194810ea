"""Plays a schedule of faults on a testbed, while a reader keeps fetching."""

import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.faults import injections
from tests.faults.convergence import verdict
from tests.faults.testbed import KINDS, Testbed
from tools.localcluster.api import RequestError

# A status is written every second, so that the watch sees what the operator believes at any time.
_BRISK = ("--grace=4s", "--heartbeat=1s", "--resync=2s")
_BETWEEN_FETCHES_S = 3.0


def play(faults):
    """Returns the history, and all that has gone wrong."""
    with Testbed.built(*_BRISK) as testbed:
        print(f"the testbed was ready at {testbed.started_s:.1f} s")
        turns = {fault.kind: threading.Lock() for fault in faults}
        is_over = threading.Event()
        with ThreadPoolExecutor(len(faults) + 1) as threads:
            reading, injected = threads.submit(_keep_fetching, testbed, is_over), []
            try:
                for fault in faults:
                    time.sleep(max(testbed.started_s + fault.at_s - time.monotonic(), 0))
                    injected.append(threads.submit(_inject, testbed, fault, turns[fault.kind]))
                for each in injected:
                    each.result()
            finally:
                is_over.set()
            reading.result()
        if wrong := verdict(testbed):
            testbed.print_logs()
        return testbed.history, wrong


def _inject(testbed, fault, turn):
    with turn:
        began_s = time.monotonic()
        getattr(injections, fault.kind)(testbed, random.Random(fault.seed), fault.lasts_s)
        print(f"{fault}: ran from {began_s:.1f} to {time.monotonic():.1f} s")


def _keep_fetching(testbed, is_over):
    for kind in itertools.cycle(KINDS):
        if is_over.wait(_BETWEEN_FETCHES_S):
            return
        with contextlib.suppress(RequestError):
            testbed.fetch(kind)
