"""Keeps the fleet's copy of one kind of object true, from a watch and from periodic lists.

The watch brings changes at once, but can't be trusted alone. kopf doesn't say when its first list
is complete, sends no DELETED for what vanished while it was away, and takes a stalled connection
for a quiet one. So the first list is our own, and a list of bare metadata checks the copy now and
then. A list overrules the copy, except for an object that the copy heard of after the list began.
"""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from fleetprof.kube.list_watch import Body
from fleetprof_operator.kube.client import Kube, Resource

SETTLE_S = 1.0
"""How far a working watch may lag behind a list."""
_TOMBSTONE_S = 600.0


class _Known(NamedTuple):
    name: str
    version: str
    step: int


class ObjectCache:
    def __init__(
        self, resource: Resource, put: Callable[[Body], None], remove: Callable[[str, str], None]
    ) -> None:
        """`remove` takes a name and a UID."""
        self.resource = resource
        self._put = put
        self._remove = remove
        self._known: dict[str, _Known] = {}
        self._deleted_s: dict[str, float] = {}
        self._steps = itertools.count()

    def observe(self, body: Body) -> None:
        """Take an object's state, unless a later one is known."""
        known = self._known.get(body["metadata"]["uid"])
        if known is None or _is_later(body["metadata"]["resourceVersion"], known.version):
            self._accept(body)

    def forget(self, uid: str) -> None:
        self._deleted_s[uid] = time.monotonic()
        if known := self._known.pop(uid, None):
            self._remove(known.name, uid)

    def clear(self) -> None:
        """For when the kind is gone. Nothing is marked as deleted, in case it only seems so."""
        known, self._known = self._known, {}
        for uid, each in known.items():
            self._remove(each.name, uid)

    async def load(self, kube: Kube) -> None:
        began = next(self._steps)
        async for body in kube.items(self.resource):
            metadata = body["metadata"]
            if self._is_behind(metadata["uid"], metadata["resourceVersion"], began):
                self._accept(body)

    async def check(self, kube: Kube) -> int:
        """Mend what the watch has missed, and return how many objects that was."""
        horizon_s = time.monotonic() - _TOMBSTONE_S
        self._deleted_s = {uid: at_s for uid, at_s in self._deleted_s.items() if at_s > horizon_s}
        began = next(self._steps)
        listed = {
            item["metadata"]["uid"]: item["metadata"]["resourceVersion"]
            async for item in kube.items(self.resource, metadata_only=True)
        }

        def missed() -> tuple[list[str], list[str]]:
            return (
                [u for u, known in self._known.items() if u not in listed and known.step < began],
                [u for u, version in listed.items() if self._is_behind(u, version, began)],
            )

        if any(missed()):
            await asyncio.sleep(SETTLE_S)
        vanished, changed = missed()
        if changed:
            await self.load(kube)
        # Last, so that a policy and its replacement never leave a node with neither.
        for uid in vanished:
            self.forget(uid)
        return len(vanished) + len(changed)

    def _is_behind(self, uid: str, version: str, began: int) -> bool:
        known = self._known.get(uid)
        if known is None:
            return uid not in self._deleted_s
        return known.step < began and known.version != version

    def _accept(self, body: Body) -> None:
        metadata = body["metadata"]
        if metadata["uid"] in self._deleted_s:
            return
        self._known[metadata["uid"]] = _Known(
            metadata["name"], metadata["resourceVersion"], next(self._steps)
        )
        self._put(body)


def _is_later(version: str, than: str) -> bool:
    if version.isdecimal() and than.isdecimal():
        return int(version) > int(than)
    return version != than
