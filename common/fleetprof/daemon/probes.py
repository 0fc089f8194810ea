"""Serves /metrics, /healthz and /readyz.

One thread blocks in accept(). `socketserver`'s own loop would wake twice a second to look for a
stop request, and an agent's idle CPU time counts towards the tax.
"""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, cast

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from fleetprof.daemon.address import EVERY_ADDRESS, Address
from fleetprof.errors import FleetprofError

Check = Callable[[], str | None]
"""Returns why the daemon is unwell, or None. Called from a thread of the server."""

MAX_CONNECTIONS = 16
_SOCKET_TIMEOUT_S = 5.0
_TEXT = "text/plain; charset=utf-8"

logger = logging.getLogger(__name__)


def listen(address: Address, purpose: str) -> socket.socket:
    """Open a listening socket, or say in one line why it can't be done."""
    try:
        if address.host == EVERY_ADDRESS and not socket.has_dualstack_ipv6():
            address = Address("0.0.0.0", address.port)
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        is_dual = address.host == EVERY_ADDRESS  # Whatever net.ipv6.bindv6only says.
        return socket.create_server(address, family=family, dualstack_ipv6=is_dual)
    except (OSError, TypeError) as error:  # TypeError: a host name that can't be encoded.
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise FleetprofError(
            f"cannot listen on {address} for {purpose}: {cause}. Choose another address"
        ) from error


class ProbeServer:
    """Serves until `close`. A check that returns a string fails its probe with that reason."""

    def __init__(
        self, address: Address, registry: CollectorRegistry, live: Check, ready: Check
    ) -> None:
        self._registry = registry
        self._checks = {"/healthz": live, "/readyz": ready}
        self._listener = listen(address, "metrics and health probes")
        self.address = Address(address.host, self._listener.getsockname()[1])
        """With the port that the kernel chose, where port 0 was asked for."""
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="probes", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Wakes accept(); close() would not.
        self._listener.close()
        self._thread.join(_SOCKET_TIMEOUT_S)

    def answer(self, path: str, accept: str) -> tuple[HTTPStatus, str, bytes]:
        if path == "/metrics":
            encode, content_type = choose_encoder(accept)
            return HTTPStatus.OK, content_type, encode(self._registry)
        if path not in self._checks:
            return HTTPStatus.NOT_FOUND, _TEXT, b"try /metrics, /healthz or /readyz\n"
        problem = self._checks[path]()
        if problem is None:
            return HTTPStatus.OK, _TEXT, b"ok\n"
        return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{problem}\n".encode(errors="replace")

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, peer = self._listener.accept()
            except OSError:
                self._closed.wait(0.1)  # Out of descriptors, perhaps: don't spin.
                continue
            self._slots.acquire()
            threading.Thread(target=self._serve, args=(connection, peer), daemon=True).start()

    def _serve(self, connection: socket.socket, peer: tuple[str, int]) -> None:
        try:
            with connection:
                _Handler(connection, peer, cast(Any, self))
        except OSError as error:
            logger.debug("a probe's connection failed", extra={"error": str(error)})
        except Exception:
            logger.exception("could not answer a probe")
        finally:
            self._slots.release()


class _Handler(BaseHTTPRequestHandler):
    timeout = _SOCKET_TIMEOUT_S

    def do_GET(self) -> None:
        status, content_type, body = cast(ProbeServer, self.server).answer(
            self.path.partition("?")[0], self.headers.get("Accept", "")
        )
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def version_string(self) -> str:
        return "fleetprof"

    def log_message(self, format: str, *args: object) -> None:
        """Probes come every few seconds, and would drown the log."""
