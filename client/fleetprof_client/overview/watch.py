"""Following the fleet: an overview at each change, or a wait for a verdict."""

import time
from collections.abc import Iterator

from fleetprof.errors import FleetprofError
from fleetprof_client.outcomes import ExitCode
from fleetprof_client.overview.feed import Feed
from fleetprof_client.overview.model import Overview

_TICK_S = 1.0
"""Without a change too, since a status goes stale and a terminal changes its size."""
_GATHER_S = 0.2
_REST_PER_WORK = 4

Moments = Iterator[tuple[Overview, str | None]]


def wait_for_verdict(feed: Feed, timeout_s: float) -> Overview:
    """The first overview with a verdict, or else the last one."""
    deadline_s = time.monotonic() + timeout_s
    moments = follow(feed)
    while True:
        overview, problem = next(moments)
        late = time.monotonic() >= deadline_s
        if problem and late:
            raise FleetprofError(problem)
        if not problem and (late or overview.exit_code is not ExitCode.COULD_NOT_RUN):
            return overview


def follow(feed: Feed) -> Moments:
    """Each overview, with why it is not current. A large fleet is redrawn less often."""
    feed.follow()
    while True:
        began_s = time.thread_time()
        problem = feed.problem  # Read first: it is cleared only after the objects are renewed.
        yield feed.overview(), problem
        time.sleep(max(_GATHER_S, _REST_PER_WORK * (time.thread_time() - began_s)))
        feed.wait(_TICK_S)
