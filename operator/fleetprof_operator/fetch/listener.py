"""The HTTPS port that the API server's proxy calls. Any pod may be able to reach it too.

A connection carries one request. Until it has shown a secret it is anonymous: each address may
open only so many a second, each has a few seconds, and past a limit the oldest gives way.
So holding connections open keeps nobody out.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from fleetprof.daemon.address import Address, peer_host
from fleetprof.daemon.bucket import Bucket, Buckets
from fleetprof.daemon.probes import listen
from fleetprof_operator.fetch.audit import Audit

MAX_ANONYMOUS = 128
PER_ADDRESS_PER_S, PER_ADDRESS_AT_ONCE = 20, 60
ANONYMOUS_S = 10.0
_HANDSHAKES_PER_S = 100
"""Of all addresses together. They run on the control loop."""
_MAX_ADDRESSES = 4096
_FLUSH_S = 30.0

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

# aiohttp logs each malformed request, with its headers, at any caller's pace.
_silent = logging.Logger("silent", logging.CRITICAL)


class _Connection(web.RequestHandler):
    def __init__(self, server: web.Server) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(
            server,
            loop=loop,
            logger=_silent,
            access_log=_silent,
            max_headers=64,
            lingering_time=0,
            auto_decompress=False,
        )
        self.lost = asyncio.Event()
        self.answered = asyncio.Event()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.lost.set()
        self.answered.set()


class Listener:
    def __init__(
        self, address: Address, tls: Callable[[], ssl.SSLContext], handle: Handler, audit: Audit
    ) -> None:
        self._socket = listen(address, "fetches")
        self._socket.setblocking(False)
        self.address = Address(address.host, self._socket.getsockname()[1])
        self._tls = tls
        self._handle = handle
        self._audit = audit
        self._server = web.Server(self._answer, handler_cancellation=True)
        self._tasks: set[asyncio.Task[None]] = set()
        self._anonymous: dict[web.RequestHandler, asyncio.Task[None]] = {}
        self._limits = Buckets(PER_ADDRESS_PER_S, PER_ADDRESS_AT_ONCE, _MAX_ADDRESSES)

    def close(self) -> None:
        self._socket.close()

    def trust(self, request: web.BaseRequest) -> None:
        """The caller has shown a secret, so the connection lasts as long as its answer."""
        self._anonymous.pop(request.protocol, None)

    async def run(self) -> None:
        pace = Bucket(_HANDSHAKES_PER_S, _HANDSHAKES_PER_S)
        try:
            while True:
                try:
                    accepted, peer = await asyncio.get_running_loop().sock_accept(self._socket)
                except OSError:
                    await asyncio.sleep(0.1)  # Out of descriptors, perhaps: don't spin.
                    continue
                if self._limits[peer[0]].take(time.monotonic()):
                    self._admit(accepted)
                    await asyncio.sleep(pace.borrow(1, time.monotonic()))
                else:
                    accepted.close()
                    self._audit.dropped.labels("rate").inc()
                    await asyncio.sleep(0)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _admit(self, accepted: socket.socket) -> None:
        if len(self._anonymous) >= MAX_ANONYMOUS:
            self._anonymous.pop(next(iter(self._anonymous))).cancel()
            self._audit.dropped.labels("room").inc()
        connection = _Connection(self._server)
        task = self._anonymous[connection] = asyncio.create_task(self._hold(accepted, connection))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _hold(self, accepted: socket.socket, connection: _Connection) -> None:
        transport = None
        try:
            try:
                async with asyncio.timeout(ANONYMOUS_S):
                    transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                        lambda: connection, accepted, ssl=self._tls()
                    )
                    await connection.lost.wait()
            except TimeoutError:
                if connection in self._anonymous:
                    self._audit.dropped.labels("slow").inc()
                    return
            await connection.answered.wait()
            async with asyncio.timeout(_FLUSH_S):
                await connection.lost.wait()
        except OSError:  # A failed handshake, or a reader that never took the last bytes.
            pass
        finally:
            self._anonymous.pop(connection, None)
            if transport is not None:
                # Early releases of Python 3.11 raise this for a TLS transport closed twice.
                with contextlib.suppress(AttributeError):
                    transport.abort()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            response = await self._handle(request.clone(remote=peer_host(request.remote or "")))
            response.force_close()
            return response
        except Exception:
            logging.getLogger(__name__).exception("could not answer a fetch")
            raise
        finally:
            if isinstance(request.protocol, _Connection):
                request.protocol.answered.set()
