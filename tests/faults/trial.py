"""Plays a schedule of faults on a stage, while a reader keeps fetching."""

import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.faults import injections
from tests.faults.client import Unavailable
from tests.faults.convergence import verdict
from tests.faults.stage import KINDS, Stage

# A status is written every second, so that the watch sees what the operator believes at any time.
_BRISK = ("--grace=4s", "--heartbeat=1s", "--resync=2s")
_BETWEEN_FETCHES_S = 3.0


def play(faults):
    """Returns the history, and all that has gone wrong."""
    with Stage.built(*_BRISK) as stage:
        print(f"the stage was ready at {stage.started_s:.1f} s")
        turns = {fault.kind: threading.Lock() for fault in faults}
        is_over = threading.Event()
        with ThreadPoolExecutor(len(faults) + 1) as threads:
            reading, injected = threads.submit(_keep_fetching, stage, is_over), []
            try:
                for fault in faults:
                    time.sleep(max(stage.started_s + fault.at_s - time.monotonic(), 0))
                    injected.append(threads.submit(_inject, stage, fault, turns[fault.kind]))
                for each in injected:
                    each.result()
            finally:
                is_over.set()
            reading.result()
        if wrong := verdict(stage):
            stage.print_logs()
        return stage.history, wrong


def _inject(stage, fault, turn):
    with turn:
        began_s = time.monotonic()
        getattr(injections, fault.kind)(stage, random.Random(fault.seed), fault.lasts_s)
        print(f"{fault}: ran from {began_s:.1f} to {time.monotonic():.1f} s")


def _keep_fetching(stage, is_over):
    for kind in itertools.cycle(KINDS):
        if is_over.wait(_BETWEEN_FETCHES_S):
            return
        with contextlib.suppress(Unavailable):
            stage.fetch(kind)
