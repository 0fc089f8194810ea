"""The tables that are on their way. Nobody blocks on one: each arrival wakes the naming thread."""

from collections.abc import Callable, Hashable


class Awaited(set[Hashable]):
    """Only the naming thread adds a key. Whichever thread ends the wait calls `on_arrival`."""

    def __init__(self) -> None:
        self.on_arrival: Callable[[], None] = lambda: None

    def discard(self, key: Hashable) -> None:
        super().discard(key)
        self.notify()

    def notify(self) -> None:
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
