"""OTLP over gRPC."""

import re
from typing import Any

import grpc

from fleetprof import __version__
from fleetprof.daemon.address import Address
from fleetprof_agent.export import wire
from fleetprof_agent.export.credentials import Credentials, tls_context
from fleetprof_agent.export.failures import Failure, Reason, otlp_outcome, pyroscope_refusal
from fleetprof_agent.export.settings import Destination

_METHOD = "/opentelemetry.proto.collector.profiles.v1development.ProfilesService/Export"
_OPTIONS = (
    ("grpc.primary_user_agent", f"fleetprof/{__version__}"),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.enable_http_proxy", 0),
)
_Code = grpc.StatusCode
_RETRYABLE = (
    *(_Code.CANCELLED, _Code.DEADLINE_EXCEEDED, _Code.ABORTED),
    *(_Code.OUT_OF_RANGE, _Code.UNAVAILABLE, _Code.DATA_LOSS),
)
_REASONS = {
    _Code.UNAUTHENTICATED: Reason.UNAUTHORIZED,
    _Code.PERMISSION_DENIED: Reason.UNAUTHORIZED,
    _Code.UNIMPLEMENTED: Reason.WRONG_ENDPOINT,
}
# gRPC says UNAVAILABLE whether the receiver did or was never reached. Only its words tell.
_NOT_CONNECTED = re.compile(
    r"failed to connect|resolution failed|errors resolving|socket closed", re.I
)
_TLS_FAILURE = re.compile(r"\b(tls|ssl)|certificate|peer name|hostname verification", re.I)
_TOO_LARGE = re.compile(r"larger than max|too large", re.I)
_DETAILS = 3  # of google.rpc.Status
_TYPE_URL, _VALUE = 1, 2  # of google.protobuf.Any
_RETRY_DELAY = 1  # of google.rpc.RetryInfo
_SECONDS, _NANOS = 1, 2  # of google.protobuf.Duration


class GrpcTransport:
    def __init__(self, destination: Destination) -> None:
        self._address, self._tls = destination.address, destination.tls
        is_packed = destination.compression == "gzip"
        self._compression = grpc.Compression.Gzip if is_packed else grpc.Compression.NoCompression
        self._channel: grpc.Channel | None = None
        self._pems: object = None

    def send(self, body: bytes, credentials: Credentials, timeout_s: float) -> Failure | None:
        if self._channel is None or credentials.pems != self._pems:
            self.close()
            self._channel, self._pems = self._open(credentials), credentials.pems
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(_METHOD)
        try:
            return otlp_outcome(call(body, timeout_s, tuple(credentials.headers.items())))
        except grpc.RpcError as error:
            failure = _failure(error, timeout_s)
        if failure.may_retry:
            # A channel that is kept dials by its own backoff, and keeps a dead connection.
            self.close()
        return failure

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def _open(self, credentials: Credentials) -> grpc.Channel:
        target = f"dns:///{Address(self._address.host, self._address.port)}"
        if not self._address.is_secure:
            return grpc.insecure_channel(target, _OPTIONS, self._compression)
        if any(pem is not None for pem in credentials.pems):
            tls_context(self._tls)  # gRPC would not say which file is wrong.
        name = self._tls.server_name
        options = (*_OPTIONS, ("grpc.ssl_target_name_override", name)) if name else _OPTIONS
        trust = grpc.ssl_channel_credentials(*credentials.pems)
        return grpc.secure_channel(target, trust, options, self._compression)


def _failure(error: Any, timeout_s: float) -> Failure:
    code, words = error.code(), error.details() or ""
    detail, wait_s = f"{code.name}: {words}", _retry_delay_s(error.trailing_metadata() or ())
    if code is _Code.DEADLINE_EXCEEDED:
        return Failure(Reason.TIMED_OUT, f"no answer in {timeout_s:.0f} s", True, wait_s or 0)
    if code is _Code.UNAVAILABLE and _NOT_CONNECTED.search(words):
        reason = Reason.TLS_FAILED if _TLS_FAILURE.search(words) else Reason.UNREACHABLE
        return Failure(reason, words.rpartition("last error: ")[2], may_retry=True)
    # Only RetryInfo tells a receiver that is busy from one that will never take the request.
    if code in _RETRYABLE or (code is _Code.RESOURCE_EXHAUSTED and wait_s is not None):
        return Failure(Reason.UNAVAILABLE, detail, True, wait_s or 0)
    if code is _Code.RESOURCE_EXHAUSTED and _TOO_LARGE.search(words):
        return Failure(Reason.TOO_LARGE, detail)
    if code not in _REASONS and (refusal := pyroscope_refusal(words, detail)):
        return refusal
    return Failure(_REASONS.get(code, Reason.REJECTED), detail)


def _retry_delay_s(trailers: Any) -> float | None:
    status = b"".join(value for key, value in trailers if key == "grpc-status-details-bin")
    for detail in wire.contents(status, _DETAILS):
        if b"".join(wire.contents(detail, _TYPE_URL)).endswith(b"/google.rpc.RetryInfo"):
            info = b"".join(wire.contents(detail, _VALUE))
            delay = b"".join(wire.contents(info, _RETRY_DELAY))
            return wire.integer(delay, _SECONDS) + wire.integer(delay, _NANOS) / 1e9
    return None
