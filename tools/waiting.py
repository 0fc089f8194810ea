"""Waiting on a condition with a deadline."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_FIRST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.25
_LONGEST_REST_S = 5.0

patience = 1
"""Multiplies every timeout. The tests raise it under emulation."""


def wait_for(
    condition: Callable[[], T | None], timeout_s: float = 30, what: str = "a condition"
) -> T:
    """Call `condition` until it gives a truthy value, and return that value.

    The last call starts after the deadline, so a starved machine still gets a fair answer.
    """
    timeout_s *= patience
    deadline = time.monotonic() + timeout_s
    pause_s = _FIRST_PAUSE_S
    while True:
        began_s = time.monotonic()
        expired = began_s >= deadline
        if value := condition():
            return value
        if expired:
            raise TimeoutError(f"waited {timeout_s:g} s for {what}; last saw {value!r}")
        # Under emulation a look can take seconds, which the threads that it waits for then lack.
        took_s = time.monotonic() - began_s
        time.sleep(max(pause_s, min(took_s, _LONGEST_REST_S)) if patience > 1 else pause_s)
        pause_s = min(pause_s * 1.5, _LONGEST_PAUSE_S)
