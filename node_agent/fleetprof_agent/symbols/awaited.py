"""The tables that are on their way, for the thread that names stacks to wait for."""

import threading
import time
from collections.abc import Collection, Hashable


class Awaited:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._keys: set[Hashable] = set()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._keys

    def add(self, key: Hashable) -> bool:
        """False if it is on its way already."""
        with self._changed:
            is_new = key not in self._keys
            self._keys.add(key)
            return is_new

    def discard(self, key: Hashable) -> None:
        with self._changed:
            self._keys.discard(key)
            self._changed.notify_all()

    def wait(self, keys: Collection[Hashable], deadline_s: float) -> bool:
        """True once none of them is on its way."""
        with self._changed:
            timeout_s = max(deadline_s - time.monotonic(), 0)
            return self._changed.wait_for(lambda: self._keys.isdisjoint(keys), timeout_s)
