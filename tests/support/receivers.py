"""Receivers on loopback that enforce export_rules.py, and that can stall, refuse and restart."""

import contextlib
import gzip
import json
import socket
import ssl
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
import zstandard
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.profiles.v1development import (
    profiles_service_pb2,
    profiles_service_pb2_grpc,
)

from tests.support.export_rules import MAX_BYTES, read_otlp, read_push
from tests.support.waiting import wait_for

PROTOCOLS = ("otlp-grpc", "otlp-http", "pyroscope")
_PATHS = {"otlp-http": "/v1development/profiles", "pyroscope": "/push.v1.PusherService/Push"}
_TYPES = {"otlp-http": "application/x-protobuf", "pyroscope": "application/proto"}


class Refusal(NamedTuple):
    http: int
    grpc: str = "UNKNOWN"
    words: str = "no"
    wait_s: float | None = None
    headers: tuple = ()


class Partial(NamedTuple):
    rejected: int
    words: str


STALL, TRICKLE = "stall", "trickle"
BUSY = Refusal(503, "UNAVAILABLE")


class Attempt(NamedTuple):
    at_s: float
    headers: dict
    body: bytes


def receiver(protocol, tls=None, backend=None):
    """`tls` is the files of a CA, a key and a certificate. Clients must then show one too.

    `backend` is one of backends.py's, which then has the last word on each request.
    """
    return (_Grpc if protocol == "otlp-grpc" else _Http)(protocol, tls, backend)


class _Receiver(contextlib.AbstractContextManager):
    def __init__(self, protocol, tls, backend):
        self.protocol, self._tls, self.backend = protocol, tls, backend
        self.profiles, self.attempts, self.broken_rules = [], [], []
        self.script = deque()
        """Faults for the next requests, one each. After them comes `fault`, for all."""
        self.fault = None
        self._stopped = threading.Event()
        # Bound and never listening: it keeps the port while the server is stopped.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.start()

    def __exit__(self, *_):
        self.stop()
        self._reserved.close()
        assert not self.broken_rules

    def destination(self, name=None, **more):
        endpoint = f"http{'s' if self._tls else ''}://127.0.0.1:{self.port}"
        return {
            "name": name or self.protocol,
            "protocol": self.protocol,
            "endpoint": endpoint,
        } | more

    def start(self):
        self._stopped = threading.Event()
        self._serve()

    def stop(self):
        if not self._stopped.is_set():
            self._stopped.set()
            self._shut_down()

    def wait(self, check, what="profiles"):
        wait_for(lambda: self.broken_rules or check(), 90, what)
        assert not self.broken_rules

    def _take(self, headers, body):
        """Returns the fault to answer with, if any."""
        stopped, fault = self._stopped, self.script.popleft() if self.script else self.fault
        self.attempts.append(Attempt(time.monotonic(), headers, body))
        try:
            profiles = (read_push if self.protocol == "pyroscope" else read_otlp)(body)
        except Exception as error:
            self.broken_rules.append(error)
            return Refusal(400, "INVALID_ARGUMENT", repr(error))
        if fault == STALL:
            stopped.wait()
            return BUSY
        if fault is None and self.backend:
            fault = self.backend.take(self.protocol, body, profiles)
        if fault is None or isinstance(fault, Partial):
            self.profiles += profiles[fault.rejected if fault else 0 :]
        return fault


def _response(partial):
    response = profiles_service_pb2.ExportProfilesServiceResponse()
    if partial:
        response.partial_success.rejected_profiles = partial.rejected
        response.partial_success.error_message = partial.words
    return response


class _Grpc(_Receiver):
    def _serve(self):
        options = [("grpc.max_receive_message_length", MAX_BYTES)]
        self._server = grpc.server(ThreadPoolExecutor(64), options=options)
        profiles_service_pb2_grpc.add_ProfilesServiceServicer_to_server(self, self._server)
        if self._tls:
            ca, key, certificate = (path.read_bytes() for path in self._tls)
            trust = grpc.ssl_server_credentials([(key, certificate)], ca, require_client_auth=True)
            self._server.add_secure_port(f"127.0.0.1:{self.port}", trust)
        else:
            self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        self._server.start()

    def _shut_down(self):
        self._server.stop(0).wait()

    def Export(self, request, context):
        fault = self._take(dict(context.invocation_metadata()), request.SerializeToString())
        if not isinstance(fault, Refusal):
            return _response(fault)
        if fault.wait_s is not None:
            info, status = error_details_pb2.RetryInfo(), status_pb2.Status()
            info.retry_delay.FromMilliseconds(round(1000 * fault.wait_s))
            status.details.add().Pack(error_details_pb2.DebugInfo(detail="first"))
            status.details.add().Pack(info)
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        return context.abort(grpc.StatusCode[fault.grpc], fault.words)


class _Http(_Receiver):
    def _serve(self):
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.owner, self._server.connections = self, []
        if self._tls:
            ca, key, certificate = self._tls
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ca)
            context.load_cert_chain(certificate, key)
            context.verify_mode = ssl.CERT_REQUIRED
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def _shut_down(self):
        self._server.shutdown()
        self._server.server_close()
        for connection in self._server.connections:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)


class _Server(ThreadingHTTPServer):
    allow_reuse_port = True
    request_queue_size = 64

    def handle_error(self, *_):
        """Clients hang up on a stall, as they should."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        owner, headers = self.server.owner, {k.lower(): v for k, v in self.headers.items()}
        self.server.connections.append(self.connection)
        body = self.rfile.read(length := int(headers["content-length"]))
        kind = _TYPES[owner.protocol]
        if len(body) < length:
            return
        if self.path != _PATHS[owner.protocol] or headers["content-type"] != kind:
            self._answer(404, "text/plain", b"not found")
            return
        unpack = {"gzip": gzip.decompress, "zstd": zstandard.decompress, None: bytes}
        fault = owner._take(headers, unpack[headers.get("content-encoding")](body))
        if fault == TRICKLE:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
            while not owner._stopped.wait(0.05):
                self.wfile.write(b".")
        elif not isinstance(fault, Refusal):
            self._answer(200, kind, _response(fault).SerializeToString())
        elif owner.protocol == "pyroscope":
            words = json.dumps({"code": fault.grpc.lower(), "message": fault.words}).encode()
            self._answer(fault.http, "application/json", words, fault)
        else:
            words = status_pb2.Status(message=fault.words).SerializeToString()
            self._answer(fault.http, kind, words, fault)

    def _answer(self, status, kind, body, refusal=None):
        headers = {"Content-Type": kind, "Content-Length": len(body)}
        if refusal and refusal.wait_s is not None:
            headers["Retry-After"] = round(refusal.wait_s)
        self.send_response(status)
        for name, value in (headers | dict(refusal.headers if refusal else ())).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
