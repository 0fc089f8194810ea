"""The tables that are on their way. Nobody blocks on one: each arrival wakes the naming thread."""

import threading
from collections.abc import Callable, Hashable


class Awaited:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._keys: set[Hashable] = set()
        self.on_arrival: Callable[[], None] = lambda: None
        """Called from whichever thread ends a wait."""

    def __contains__(self, key: Hashable) -> bool:
        return key in self._keys

    def add(self, key: Hashable) -> bool:
        """False if it is on its way already."""
        with self._lock:
            is_new = key not in self._keys
            self._keys.add(key)
            return is_new

    def discard(self, key: Hashable) -> None:
        self._keys.discard(key)
        self.on_arrival()


class Pending:
    """The tables that some stacks still need. For the thread that names them."""

    def __init__(self, awaited: Awaited) -> None:
        self._awaited = awaited
        self._steps: dict[Hashable, list[Callable[[Pending], None]]] = {}

    def add(self, key: Hashable, *then: "Callable[[Pending], None]") -> None:
        """`then` is called once the table has come or failed, and may add more."""
        self._steps.setdefault(key, []).extend(then)

    def advance(self) -> bool:
        """Uses what has come. False if some are still on their way."""
        while arrived := [key for key in self._steps if key not in self._awaited]:
            for key in arrived:
                for step in self._steps.pop(key):
                    step(self)
        return not self._steps
