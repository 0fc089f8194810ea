"""OTLP over HTTP, and Pyroscope's push, which is the Connect protocol's plain POST.

http.client follows no redirect and heeds no proxy setting, so headers go only where they are meant.
"""

import contextlib
import email.utils
import http.client
import json
import socket
import ssl
import threading
import time

from fleetprof import __version__
from fleetprof_agent.export import wire
from fleetprof_agent.export.credentials import Credentials, tls_context
from fleetprof_agent.export.failures import Failure, Reason, otlp_outcome, pyroscope_refusal
from fleetprof_agent.export.settings import Destination
from fleetprof_agent.worker.child import is_readable

_OTLP_PATH = "/v1development/profiles"
_PUSH_PATH = "/push.v1.PusherService/Push"
_MAX_ANSWER_BYTES = 1 << 20
_RETRYABLE = (429, 502, 503, 504)
_RETRYABLE_PUSH = (408, 500, *_RETRYABLE)
"""Pyroscope answers 500 while one of its own parts is away."""
_REASONS = {
    **dict.fromkeys(range(300, 400), Reason.REDIRECTED),
    **dict.fromkeys((401, 403), Reason.UNAUTHORIZED),
    **dict.fromkeys((404, 405, 415, 501), Reason.WRONG_ENDPOINT),
    413: Reason.TOO_LARGE,
}
_STATUS_MESSAGE = 2  # of google.rpc.Status


class HttpTransport:
    def __init__(self, destination: Destination) -> None:
        self._address, self._tls = destination.address, destination.tls
        self._is_otlp = destination.protocol == "otlp-http"
        path = _OTLP_PATH if self._is_otlp else _PUSH_PATH
        self._path = self._address.path.removesuffix(path) + path
        self._headers = {"user-agent": f"fleetprof/{__version__}"}
        if self._is_otlp:
            self._headers["content-type"] = "application/x-protobuf"
            if destination.compression != "none":
                self._headers["content-encoding"] = destination.compression
        else:
            self._headers |= {"content-type": "application/proto", "connect-protocol-version": "1"}
        self._connection = http.client.HTTPConnection(self._address.host, self._address.port)
        if self._address.is_secure:
            self._connection.default_port = 443  # Which the Host header leaves out.
        self._connection.auto_open = False
        self._context: ssl.SSLContext | None = None
        self._pems: object = None

    def send(self, body: bytes, credentials: Credentials, timeout_s: float) -> Failure | None:
        if self._address.is_secure and credentials.pems != self._pems:
            self.close()
            self._context, self._pems = tls_context(self._tls), credentials.pems
        deadline_s = time.monotonic() + timeout_s
        try:
            response, answer = self._exchange(body, credentials, deadline_s)
        except (OSError, http.client.HTTPException) as error:
            self.close()
            if time.monotonic() >= deadline_s:
                return Failure(Reason.TIMED_OUT, f"no answer in {timeout_s:.0f} s", may_retry=True)
            if isinstance(error, OSError):
                is_tls = isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)
                reason = Reason.TLS_FAILED if is_tls else Reason.UNREACHABLE
                return Failure(reason, error.strerror or str(error), may_retry=True)
            return Failure(Reason.WRONG_ENDPOINT, "the answer is not HTTP/1", may_retry=True)
        return self._judge(response, answer)

    def close(self) -> None:
        self._connection.close()

    def _exchange(
        self, body: bytes, credentials: Credentials, deadline_s: float
    ) -> tuple[http.client.HTTPResponse, bytes]:
        connection = self._connection
        # Between requests, all that can come is its end.
        if connection.sock is None or is_readable(connection.sock.fileno(), 0):
            self.close()
            connection.sock = self._connect(max(deadline_s - time.monotonic(), 0.01))
        # A socket's own timeout is for each read, and would let an answer trickle in for ever.
        connection.sock.settimeout(None)
        alarm = threading.Timer(deadline_s - time.monotonic(), _cut_off, [connection.sock])
        alarm.daemon = True
        alarm.start()
        try:
            # A receiver may refuse, and hang up, before it has read all of the request.
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                connection.request("POST", self._path, body, self._headers | credentials.headers)
            with connection.getresponse() as response:
                answer = response.read(_MAX_ANSWER_BYTES)
                if not response.isclosed():
                    self.close()
        finally:
            alarm.cancel()
        if time.monotonic() >= deadline_s:
            raise TimeoutError  # An answer that was cut off can look whole.
        return response, answer

    def _connect(self, timeout_s: float) -> socket.socket:
        host, port = self._address.host, self._address.port
        plain = socket.create_connection((host, port), timeout_s)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if self._context is None:
            return plain
        return self._context.wrap_socket(plain, server_hostname=self._tls.server_name or host)

    def _judge(self, response: http.client.HTTPResponse, answer: bytes) -> Failure | None:
        status, kind = response.status, response.headers.get_content_type()
        if 200 <= status < 300:
            if kind == "text/html":
                return Failure(Reason.WRONG_ENDPOINT, "the answer is a web page")
            return otlp_outcome(answer) if self._is_otlp and "proto" in kind else None
        words = _words_in(answer, kind)
        detail = ": ".join(filter(None, (f"HTTP {status}", words)))
        if status in (400, 500) and (refusal := pyroscope_refusal(words, detail)):
            return refusal
        if status in (_RETRYABLE if self._is_otlp else _RETRYABLE_PUSH):
            wait_s = _retry_after_s(response.getheader("Retry-After", ""))
            return Failure(Reason.UNAVAILABLE, detail, may_retry=True, retry_after_s=wait_s)
        return Failure(_REASONS.get(status, Reason.REJECTED), detail)


def _cut_off(connection: socket.socket) -> None:
    # Beneath TLS, whose state belongs to the thread that is reading.
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


def _words_in(answer: bytes, kind: str) -> str:
    if "proto" in kind:
        answer = b"".join(wire.contents(answer, _STATUS_MESSAGE))
    elif "json" in kind:
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            return str(json.loads(answer)["message"])
    return "" if kind == "text/html" else answer.decode(errors="replace")


def _retry_after_s(header: str) -> float:
    """It is a number of seconds, or a date."""
    try:
        if header.strip().isdecimal():
            return float(header)
        return max(email.utils.parsedate_to_datetime(header).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return 0
