"""Has the engine hand over a policy's open interval, but not so often that its cost shows it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future

from fleetprof.daemon.bucket import Bucket

_RATE_PER_S, _BURST = 0.1, 5
_MAX_REMEMBERED = 256


class Flushes:
    def __init__(self, flush: Callable[[str], Future[None]]) -> None:
        self._flush = flush
        self._allowances: dict[str, Bucket] = {}
        self._coming: dict[str, asyncio.Task[None]] = {}
        """Those that have not begun, and so will do for anyone who asks meanwhile."""

    async def done_within(self, policy: str, patience_s: float) -> bool:
        """Whether all that was sampled before the call is now in the window, or marked as lost."""
        if policy not in self._coming:
            if len(self._coming) >= _MAX_REMEMBERED:
                return False
            self._coming[policy] = asyncio.create_task(self._in_turn(policy))
        done, _ = await asyncio.wait([self._coming[policy]], timeout=patience_s)
        return bool(done)

    async def _in_turn(self, policy: str) -> None:
        now_s, allowances = time.monotonic(), self._allowances
        allowance = allowances.pop(policy, None) or Bucket(_RATE_PER_S, _BURST, now_s)
        if len(allowances) >= _MAX_REMEMBERED:
            del allowances[next(iter(allowances))]
        allowances[policy] = allowance
        await asyncio.sleep(allowance.borrow(1, now_s))
        del self._coming[policy]
        await asyncio.shield(asyncio.wrap_future(self._flush(policy)))
