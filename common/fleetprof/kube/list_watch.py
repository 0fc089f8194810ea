"""The one loop that keeps a copy of a collection current: list it, then watch from that version.

A watch that the server ends is resumed where it was. After any failure the collection is listed
again, which is how deletions meanwhile are noticed; until then the last copy stands. A 410 only
says that the version is too old, so it leads to a list but is not reported as a failure.

The loop is a coroutine, and its transport is an argument. The operator awaits it on its event loop.
The agent and the command give it blocking calls, with which it never suspends, and run it in a
thread with `run_blocking`. Objects stay plain JSON, and only what `read` makes of each is kept.
"""

import contextlib
import json
import random
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from http import HTTPStatus
from typing import Any, Generic, NamedTuple, TypeVar

from fleetprof.daemon.backoff import Backoff
from fleetprof.kube.errors import ApiError

Body = dict[str, Any]
Query = Mapping[str, Any]
T = TypeVar("T")

PAGE_SIZE = 250
WATCH = {"watch": "true", "allowWatchBookmarks": "true"}
"""What a transport adds to the query of a watch."""
_STEADY_S = 5.0
"""A watch that ends sooner is not resumed at once."""


class Transport(NamedTuple):
    """`get` and `watch` take a path and a query, and raise ApiError."""

    get: Callable[[str, Query], Awaitable[Body]]
    watch: Callable[[str, Query], contextlib.AbstractAsyncContextManager[AsyncIterator[Body]]]
    """Entered once the server has accepted the watch. Gives its events."""
    sleep: Callable[[float], Awaitable[object]]

    @classmethod
    def blocking(
        cls,
        get: Callable[[str, Query], Body],
        watch: Callable[[str, Query], contextlib.AbstractContextManager[Iterator[Body]]],
        sleep: Callable[[float], object],
    ) -> "Transport":
        async def call(function: Callable[..., T], *arguments: object) -> T:
            return function(*arguments)

        async def each(events: Iterator[Body]) -> AsyncIterator[Body]:
            for event in events:
                yield event

        @contextlib.asynccontextmanager
        async def watching(path: str, query: Query) -> AsyncIterator[AsyncIterator[Body]]:
            with watch(path, query) as events:
                yield each(events)

        return cls(lambda path, query: call(get, path, query), watching, lambda s: call(sleep, s))

    async def pages(self, path: str, query: Query) -> AsyncIterator[Body]:
        """Of a list as of one moment."""
        while True:
            page = await self.get(path, query)
            if "items" not in page:
                raise ApiError(f"the answer to GET {path} is not a list")
            page["items"] = page["items"] or []
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query = {**query, "continue": token}


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """For work on a blocking transport."""
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("the transport is not a blocking one")


def read_event(line: bytes, refusal: Callable[[int, bytes], ApiError]) -> Body:
    """Raises ValueError, or for an ERROR event what `refusal` makes of its code and Status."""
    event = json.loads(line)
    if not isinstance(event, dict) or not isinstance(event.get("object"), dict):
        raise ValueError("an event holds no object")
    if event.get("type") == "ERROR":
        raise refusal(event["object"].get("code"), json.dumps(event["object"]).encode())
    return event


class ListWatch(ABC, Generic[T]):
    """A subclass says what to keep of an object, and hears of changes in its `on_` methods."""

    watch_s = (300, 600)
    """The server is asked to end each watch after a time between these, so that none coincide."""
    resumes = True
    """False: every watch is followed by a list."""

    def __init__(
        self, transport: Transport, path: str, backoff: Backoff, selector: Query | None = None
    ) -> None:
        self._transport, self._path, self._backoff = transport, path, backoff
        self._selector = selector or {}
        self._version = "0"
        self.objects: dict[str, T] = {}
        """By UID."""
        self.is_stopped = False

    @abstractmethod
    def read(self, body: Body) -> T | None:
        """None leaves the object out. An error leads to a new list."""

    def on_list(self) -> None:
        """`objects` has been replaced."""

    def on_watch(self) -> None:
        """The server has accepted a watch."""

    def on_change(self, old: T | None, new: T | None) -> None:
        """One of `objects` has come, changed or gone."""

    def on_pause(self, failure: Exception | None) -> None:
        """Changes go unseen from now until the next list or watch."""

    async def list(self) -> None:
        await self._list_with(limit=PAGE_SIZE)

    async def run(self, is_listed: bool = False) -> None:
        """Until `is_stopped`, which is looked at after each event and each pause."""
        while not self.is_stopped:
            failure: Exception | None = None
            try:
                if not is_listed:
                    await self.list()
                began_s = time.monotonic()
                await self._watch()
                is_listed = self.resumes
                if time.monotonic() > began_s + _STEADY_S:
                    self._backoff.reset()
                    continue
            except Exception as error:  # If the loop died, an old copy would pass for current.
                is_listed = False
                if not (isinstance(error, ApiError) and error.status == HTTPStatus.GONE):
                    failure = error
            self.on_pause(failure)
            await self._transport.sleep(self._backoff.fail())

    def apply(self, type: str, body: Body) -> None:
        uid, new = body["metadata"]["uid"], None if type == "DELETED" else self.read(body)
        old = self.objects.get(uid)
        if new is None:
            self.objects.pop(uid, None)
        else:
            self.objects[uid] = new
        if new != old:
            self.on_change(old, new)

    async def _list_with(self, **options: object) -> None:
        objects = {}
        async for page in self._transport.pages(self._path, {**self._selector, **options}):
            for body in page["items"]:
                if (kept := self.read(body)) is not None:
                    objects[body["metadata"]["uid"]] = kept
        self.objects, self._version = objects, page["metadata"]["resourceVersion"]
        self.on_list()

    async def _watch(self) -> None:
        span = {"resourceVersion": self._version, "timeoutSeconds": random.randint(*self.watch_s)}
        async with self._transport.watch(self._path, {**self._selector, **span}) as events:
            self.on_watch()
            async for event in events:
                if self.is_stopped:
                    return
                self._version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self.apply(event["type"], event["object"])
