"""Answers go out on calls of their own, over the connection that the Fetch came by."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from fleetprof.api import agent_pb2
from fleetprof.api.protocol import MAX_CHUNK_BYTES, MAX_FETCH_S, TOKEN_KEY, UPLOAD_METHOD
from fleetprof_agent.store.queries import Send

Answer = Callable[[agent_pb2.Fetch, Send], Coroutine[Any, Any, None]]

_MAX_CALLS = 64
"""Far more than may run or wait: the rest of these are only being told so."""
_LONGEST_CALL_S = MAX_FETCH_S + 60

logger = logging.getLogger(__name__)


class Uploads:
    def __init__(self, channel: grpc.aio.Channel, node: str, answer: Answer) -> None:
        self._node, self._answer = node, answer
        self._open: Any = channel.stream_unary(
            UPLOAD_METHOD,
            request_serializer=agent_pb2.UploadPart.SerializeToString,
            response_deserializer=agent_pb2.UploadReceipt.FromString,
        )
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, fetch: agent_pb2.Fetch, token: str) -> None:
        if len(self._tasks) < _MAX_CALLS:
            task = asyncio.create_task(self._upload(fetch, token))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _upload(self, fetch: agent_pb2.Fetch, token: str) -> None:
        metadata = ((TOKEN_KEY, f"Bearer {token}"),) if token else ()
        call = self._open(metadata=metadata, timeout=_LONGEST_CALL_S)
        start = agent_pb2.UploadPart(start=agent_pb2.UploadStart(id=fetch.id, node=self._node))
        started = asyncio.create_task(call.write(start))
        has_ended = False

        async def send(content: bytes, end: agent_pb2.UploadEnd) -> None:
            nonlocal has_ended
            await started
            for at in range(0, len(content), MAX_CHUNK_BYTES):
                await call.write(agent_pb2.UploadPart(chunk=content[at : at + MAX_CHUNK_BYTES]))
            has_ended = True
            await call.write(agent_pb2.UploadPart(end=end))
            await call.done_writing()
            await call

        answering = asyncio.create_task(self._answer(fetch, send))
        # The operator ends the call when nobody waits for the answer any more.
        call.add_done_callback(lambda _: has_ended or answering.cancel())
        try:
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                await answering
        except Exception:
            logger.exception("could not answer a query")
        finally:
            call.cancel()
            await asyncio.gather(started, return_exceptions=True)
