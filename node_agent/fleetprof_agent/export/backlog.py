"""The requests that wait for one destination, oldest first, within a bound in bytes."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

_OVERHEAD_BYTES = 256


class Batch(NamedTuple):
    uid: str
    is_tenants: bool
    body: bytes
    profiles: int
    made_s: float

    @property
    def size(self) -> int:
        return len(self.body) + _OVERHEAD_BYTES


class Backlog:
    """The caller locks. The batch that is being sent counts, but is never evicted."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.bytes = max_bytes, 0
        self.waiting: Counter[str] = Counter()
        """Batches, by the policy's UID."""
        self.sending: Batch | None = None
        self._lines: dict[bool, deque[Batch]] = {True: deque(), False: deque()}
        """By whether they are tenants'."""

    def __bool__(self) -> bool:
        return bool(self.bytes)

    @property
    def oldest(self) -> Batch | None:
        firsts = (line[0] for line in self._lines.values() if line)
        return min(firsts, key=lambda batch: batch.made_s, default=None)

    def put(self, batch: Batch) -> Iterator[Batch]:
        """Yields what has to go for it: tenants' batches before any other, and the oldest first."""
        self._lines[batch.is_tenants].append(batch)
        self.bytes += batch.size
        self.waiting[batch.uid] += 1
        while self.bytes > self.max_bytes:
            yield self._release((self._lines[True] or self._lines[False]).popleft())

    def take_older_than(self, made_s: float) -> Iterator[Batch]:
        for line in self._lines.values():
            while line and line[0].made_s < made_s:
                yield self._release(line.popleft())

    def begin(self, oldest: Batch) -> None:
        self.sending = self._lines[oldest.is_tenants].popleft()

    def end(self, keep: bool) -> None:
        batch, self.sending = self.sending, None
        if batch and keep:
            self._lines[batch.is_tenants].appendleft(batch)
        elif batch:
            self._release(batch)

    def _release(self, batch: Batch) -> Batch:
        self.bytes -= batch.size
        self.waiting[batch.uid] -= 1
        if not self.waiting[batch.uid]:
            del self.waiting[batch.uid]
        return batch
