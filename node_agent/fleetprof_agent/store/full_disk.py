"""On a full disk the old gives way to the new, within limits.

Whatever filled the disk may take each block that is freed. The window must not feed it the very
history that would explain it.
"""

import errno
from collections.abc import Callable

_SPARE_BYTES = 12 << 10
"""Enough for the assignment and the clock."""
_BETWEEN_FUTILE_TRIES_NS = 300 * 10**9
_OVER_AFTER_NS = 3600 * 10**9


class FullDisk:
    def __init__(
        self, now_ns: Callable[[], int], used_bytes: Callable[[], int], evict: Callable[[], bool]
    ) -> None:
        """`evict` removes one file, if there is one."""
        self._now_ns, self._used_bytes, self._evict = now_ns, used_bytes, evict
        self._until_ns = self._may_evict_at_ns = self._floor_bytes = 0

    @property
    def is_recent(self) -> bool:
        return self._now_ns() < self._until_ns

    def with_room(self, write: Callable[[], None], size: int) -> None:
        """Raises what `write` does."""
        try:
            write()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._make_room(size):
                raise
            write()
            self._may_evict_at_ns = 0

    def _make_room(self, size: int) -> bool:
        now_ns, used_bytes = self._now_ns(), self._used_bytes()
        if not self.is_recent:
            self._floor_bytes = 0
        self._floor_bytes = max(self._floor_bytes, used_bytes // 2)
        self._until_ns = now_ns + _OVER_AFTER_NS
        if now_ns < self._may_evict_at_ns:
            return False
        goal_bytes, has_evicted = max(used_bytes - size - _SPARE_BYTES, self._floor_bytes), False
        while self._used_bytes() > goal_bytes and self._evict():
            has_evicted, self._may_evict_at_ns = True, now_ns + _BETWEEN_FUTILE_TRIES_NS
        return has_evicted
