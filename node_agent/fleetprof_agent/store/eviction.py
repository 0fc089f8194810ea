"""Removes files before their time: when the store is at its ceiling, or its disk is full.

The oldest file of the largest holder goes. A cluster policy holds for itself, and a namespace for
all of its tenants' policies. So a busy policy pushes out its own history, and more policies gain a
tenant nothing. Tenants together give way first while they hold over half.

Whatever filled the disk may take each block that is freed, and must not be fed the very history
that would explain it. So it can take half of the store. After that a new file only replaces old
ones.
"""

import errno
from collections import Counter
from collections.abc import Callable, Collection

from fleetprof.api.protocol import GapReason
from fleetprof.coverage.stored import Stored
from fleetprof_agent.store.folders import Folders, PolicyFolder, age_order

_SPARE_BYTES = 12 << 10
"""Enough for the assignment and the clock."""
_BETWEEN_FUTILE_TRIES_NS = 300 * 10**9
_FULL_FOR_NS = 3600 * 10**9


class Evictor:
    """The caller locks. `record_loss` is given a folder's name and files before they go."""

    def __init__(
        self,
        folders: Folders,
        now_ns: Callable[[], int],
        record_loss: Callable[[str, list[Stored], GapReason], None],
    ) -> None:
        self._folders, self._now_ns, self._record_loss = folders, now_ns, record_loss
        self._full_until_ns = self._may_evict_at_ns = self._floor_bytes = 0
        self.discarded: Counter[GapReason] = Counter()

    @property
    def was_disk_full_lately(self) -> bool:
        return self._now_ns() < self._full_until_ns

    def discard(self, folder: PolicyFolder, files: list[Stored], reason: GapReason) -> None:
        self._record_loss(folder.name, files, reason)
        for each in files:
            folder.remove(each)
        self.discarded[reason] += len(files)

    def shrink_to_ceiling(self) -> None:
        self._shrink_to(self._folders.max_bytes, GapReason.EVICTED)

    def write(self, attempt: Callable[[], None], size: int) -> None:
        """On a full disk it frees `size` bytes and tries again. Raises what `attempt` does."""
        try:
            attempt()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._free(size):
                raise
            attempt()
            self._may_evict_at_ns = 0

    def _free(self, size: int) -> bool:
        now_ns, used_bytes = self._now_ns(), self._folders.used_bytes
        if not self.was_disk_full_lately:
            self._floor_bytes = 0
        self._floor_bytes = max(self._floor_bytes, used_bytes // 2)
        self._full_until_ns = now_ns + _FULL_FOR_NS
        goal_bytes = max(used_bytes - size - _SPARE_BYTES, self._floor_bytes)
        if now_ns < self._may_evict_at_ns or used_bytes <= goal_bytes:
            return False
        self._may_evict_at_ns = now_ns + _BETWEEN_FUTILE_TRIES_NS
        self._shrink_to(goal_bytes, GapReason.DISK_FULL)
        return True

    def _shrink_to(self, max_bytes: int, reason: GapReason) -> None:
        while self._folders.used_bytes > max_bytes:
            folder = _next_to_give_way([each for each in self._folders.values() if each.files])
            self.discard(folder, [min(folder.files, key=age_order)], reason)
            if not folder.files:
                folder.delete()


def _next_to_give_way(folders: Collection[PolicyFolder]) -> PolicyFolder:
    tenants = [each for each in folders if each.namespace]
    if 2 * sum(each.used_bytes for each in tenants) > sum(each.used_bytes for each in folders):
        folders = tenants
    held: Counter[str] = Counter()
    for each in folders:
        held[_holder(each)] += each.used_bytes
    largest = max(held, key=held.__getitem__)
    own = [each for each in folders if _holder(each) == largest]
    return max(own, key=lambda each: each.used_bytes)


def _holder(folder: PolicyFolder) -> str:
    return f"{folder.namespace}/" if folder.namespace else folder.name
