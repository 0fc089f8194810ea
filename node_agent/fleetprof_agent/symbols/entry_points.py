"""Whether a walk by frame pointers has come to the place where its thread or fiber began.

Such a walk ends wherever the register holds something else, so how it ended says nothing. Nor does
the last function's name. A small job reads each binary's entries, ahead of its symbols.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from fleetprof_agent.process.binaries import Binary
from fleetprof_agent.process.entry_ranges import MAX_RANGES, RANGE, unpack_ranges
from fleetprof_agent.process.files import Identity
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.jobs import JobKind, Outcome
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler

ENTRIES = JobKind(
    "entries",
    version=1,
    function="fleetprof_agent.runtimes.binaries:entry_ranges",
    urgent=True,
    max_bytes=MAX_RANGES * RANGE.size,
)
# Beyond an entry, a walk may have taken a few steps through garbage.
_LAST_FRAMES = 4


class EntryPoints:
    """For the thread that names stacks. Addresses are leaf first."""

    def __init__(self, scheduler: JobScheduler) -> None:
        self._scheduler = scheduler
        self._ranges: dict[Identity, list[tuple[int, int]]] = {}

    def request(self, image: ProcessImage, addresses: Sequence[int], pending: Pending) -> None:
        for _, binary, identity, _ in _last_places(image, addresses):
            if identity in self._ranges:
                continue
            pending.add(key := (identity, ENTRIES))
            if key not in self._scheduler.awaited:
                self._scheduler.awaited.add(key)
                if not self._scheduler.request(
                    binary, ENTRIES, partial(self._keep, identity), image
                ):
                    self._scheduler.awaited.discard(key)

    def frames_to_entry(self, image: ProcessImage, addresses: Sequence[int]) -> int:
        """How many there are up to the outermost entry, with that. Zero if there is none."""
        for depth, _, identity, offset in _last_places(image, addresses):
            if any(0 <= offset - start < size for start, size in self._ranges.get(identity, ())):
                return depth + 1
        return 0

    def _keep(self, identity: Identity, outcome: Outcome) -> None:
        if outcome.is_final:
            remember(self._ranges, identity, unpack_ranges(outcome.content or b""))
        if identity not in self._scheduler.awaited:
            self._scheduler.binaries.release(identity)
        self._scheduler.awaited.discard((identity, ENTRIES))


def _last_places(
    image: ProcessImage, addresses: Sequence[int]
) -> Iterator[tuple[int, Binary, Identity, int]]:
    """Of the calls that the last callers made, from the root: each one's depth, file and offset."""
    for depth in range(len(addresses) - 1, 0, -1)[:_LAST_FRAMES]:
        call = addresses[depth] - 1
        if (mapping := image.mapping_at(call)) and (identity := mapping.binary.identity):
            yield depth, mapping.binary, identity, call - mapping.start + mapping.offset
