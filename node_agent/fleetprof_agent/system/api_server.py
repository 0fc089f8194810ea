"""A small, blocking client of the Kubernetes API, for an agent that runs in a pod.

The `kubernetes` package would add 9 MB to the 56 MB of every node's agent, or 31 MB with its typed
API, and puts no bound on the size of a reply. The agent only reads.
Each request reads the token and the CA afresh, since the kubelet replaces both in place.
"""

import contextlib
import http.client
import json
import os
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlencode

from fleetprof import __version__
from fleetprof.errors import BadInputError
from fleetprof.kube.errors import ApiError, message_in
from fleetprof.kube.list_watch import WATCH, Body, read_event
from fleetprof.kube.trust import trust_as_kubectl

SERVICE_ACCOUNT_DIR = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MAX_REPLY_BYTES = 16 << 20
MAX_EVENT_BYTES = 8 << 20
"""etcd takes no object over 1.5 MB, but JSON is larger than what it stores."""
_TIMEOUT_S = 10.0
_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


class ReplyTooLargeError(ApiError):
    pass


class ApiServer:
    """For any number of threads. Every failure of a request is an ApiError."""

    def __init__(self, host: str, port: int, account_dir: Path = SERVICE_ACCOUNT_DIR) -> None:
        self._host, self._port, self._account_dir = host.strip("[]"), port, account_dir
        self._lock = threading.Lock()
        self._sockets: set[socket.socket] = set()
        self._closed = False

    @classmethod
    def in_cluster(cls, account_dir: Path = SERVICE_ACCOUNT_DIR) -> "ApiServer | None":
        """None outside a pod."""
        host = os.environ.get("KUBERNETES_SERVICE_HOST")
        port = os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
        if not host:
            return None
        if not (port.isdecimal() and 0 < int(port) < 1 << 16):
            raise BadInputError(f"KUBERNETES_SERVICE_PORT must be a port number, not {port!r}")
        return cls(host, int(port), account_dir)

    def __str__(self) -> str:
        return f"[{self._host}]:{self._port}" if ":" in self._host else f"{self._host}:{self._port}"

    def get(
        self, path: str, query: Mapping[str, object] | None = None, timeout_s: float = _TIMEOUT_S
    ) -> Body:
        with self._request(path, query or {}, timeout_s) as reply:
            deadline_s, content = time.monotonic() + timeout_s, bytearray()
            while data := reply.read1(1 << 16):
                content += data
                if len(content) > MAX_REPLY_BYTES:
                    raise ReplyTooLargeError(
                        f"the reply for {path} is over {MAX_REPLY_BYTES} bytes"
                    )
                if time.monotonic() > deadline_s:
                    raise TimeoutError("timed out")
            if not isinstance(found := json.loads(content), dict):
                raise ValueError("the reply is not a JSON object")
            return found

    @contextlib.contextmanager
    def watch(
        self, path: str, query: Mapping[str, object], silence_s: float
    ) -> Iterator[Iterator[Body]]:
        """Entered once the server has accepted the watch; gives its events.

        They end when the server ends the watch, or says nothing for `silence_s`. An ERROR
        event, such as 410 for a resource version that is too old, is raised.
        """
        query = {**query, **WATCH}
        with self._request(path, query, min(_TIMEOUT_S, silence_s), silence_s) as reply:
            yield _events_in(reply)

    def close(self) -> None:
        """Ends the requests under way, and fails later ones."""
        with self._lock:
            self._closed = True
            for each in self._sockets:
                with contextlib.suppress(OSError):
                    # Beneath TLS, whose state belongs to the thread that is reading.
                    socket.socket.shutdown(each, socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _request(
        self, path: str, query: Mapping[str, object], timeout_s: float, silence_s: float = 0
    ) -> Iterator[http.client.HTTPResponse]:
        try:
            headers = {
                "Authorization": f"Bearer {self._read('token').strip()}",
                "Accept": "application/json",
                "User-Agent": f"fleetprof-agent/{__version__}",
            }
            with self._connection(timeout_s) as connection:
                link = connection.sock
                connection.request("GET", f"{path}?{urlencode(query)}".rstrip("?"), None, headers)
                with connection.getresponse() as reply:
                    if reply.status != HTTPStatus.OK:
                        raise _refusal(reply.status, reply.read(1 << 14))
                    link.settimeout(silence_s or timeout_s)
                    yield reply
        except (OSError, ValueError, RecursionError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise ApiError(f"no usable answer from the API server at {self}: {cause}") from error

    @contextlib.contextmanager
    def _connection(self, timeout_s: float) -> Iterator[http.client.HTTPSConnection]:
        context = trust_as_kubectl(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        context.load_verify_locations(cadata=self._read("ca.crt"))
        connection = http.client.HTTPSConnection(
            self._host, self._port, timeout=timeout_s, context=context
        )
        with contextlib.closing(connection):
            connection.connect()
            link = connection.sock
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            with self._lock:
                if self._closed:
                    raise ApiError("the agent is stopping")
                self._sockets.add(link)
            try:
                yield connection
            finally:
                with self._lock:
                    self._sockets.discard(link)

    def _read(self, name: str) -> str:
        path = self._account_dir / name
        try:
            return path.read_text(encoding="ascii", errors="ignore")
        except OSError as error:
            raise ApiError(
                f"cannot read {path}: {error.strerror}; mount the ServiceAccount's token, "
                "or correct --service-account-dir"
            ) from None


def _events_in(reply: http.client.HTTPResponse) -> Iterator[Body]:
    # Without its newline, an event was cut short by the end of the connection.
    with contextlib.suppress(TimeoutError):
        while (line := reply.readline(MAX_EVENT_BYTES)).endswith(b"\n"):
            yield read_event(line, _refusal)
        if len(line) == MAX_EVENT_BYTES:
            raise ValueError(f"an event is over {MAX_EVENT_BYTES >> 20} MB")


def _refusal(status: int, content: bytes) -> ApiError:
    return ApiError(f"the API server answered {status}: {message_in(content)[:300]}", status)
