"""The tables that are on their way, for the thread that names stacks to wait for."""

import threading
import time
from collections.abc import Callable, Collection, Hashable


class Awaited:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._keys: set[Hashable] = set()
        self.on_arrival: Callable[[], None] = lambda: None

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
        self.on_arrival()

    def wait(self, keys: Collection[Hashable], deadline_s: float) -> bool:
        """True once any of them is no longer on its way."""
        with self._changed:
            timeout_s = max(deadline_s - time.monotonic(), 0)
            return self._changed.wait_for(lambda: not self._keys.issuperset(keys), timeout_s)


class Pending:
    """The tables that some stacks still need. For the thread that names them."""

    def __init__(self, awaited: Awaited) -> None:
        self._awaited = awaited
        self._steps: dict[Hashable, list[Callable[[Pending], None]]] = {}

    def add(self, key: Hashable, *then: "Callable[[Pending], None]") -> None:
        """`then` is called once the table has come or failed, and may add more."""
        self._steps.setdefault(key, []).extend(then)

    def wait(self, timeout_s: float) -> bool:
        """False if some are still on their way."""
        deadline_s = time.monotonic() + timeout_s
        while self._steps and self._awaited.wait(self._steps, deadline_s):
            for key in [key for key in self._steps if key not in self._awaited]:
                for step in self._steps.pop(key):
                    step(self)
        return not self._steps
