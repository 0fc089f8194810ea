"""One gRPC call over TLS, with just enough HTTP/2 for that.

A channel of gRPC's own costs its client more than it costs the operator, so thousands of them
would leave the operator no CPU to be measured on. The server sees what it would of an agent: a
handshake, a token, flow control and pings. No header of the answer is decoded.
"""

import asyncio
import errno
import os
import socket
import ssl
import struct
import time
from collections.abc import Callable

from fleetprof.api.protocol import CONNECT_METHOD, TOKEN_KEY

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SETTING = 4
_DEFAULT_WINDOW, _OUR_WINDOW = 65_535, 1 << 30
_MAX_FRAME = 16_384
_CALL = 1
_PING_S = 5.0
"""As an agent: a ping after this long in silence, and as long again for the answer."""


class Call:
    def __init__(self, on_admitted: Callable[[], None], on_message: Callable[[bytes], None]):
        self._on_admitted, self._on_message = on_admitted, on_message
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self._socket = socket.socket()
        self._frames = self._messages = self._unsent = self._unframed = b""
        self._initial_window = _DEFAULT_WINDOW
        self._windows = [_DEFAULT_WINDOW, _DEFAULT_WINDOW]
        """Of the connection, and of the call."""
        self._heard_s, self._pinged = 0.0, False
        self._timer: asyncio.TimerHandle | None = None

    async def dial(
        self, source: str, port: int, tls: ssl.SSLContext, name: str, token: str, limit_s: float
    ) -> None:
        """Raises OSError, which includes TimeoutError."""
        deadline_s = time.monotonic() + limit_s
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.bind((source, 0))
        failure = self._socket.connect_ex(("127.0.0.1", port))
        if failure == errno.EINPROGRESS:
            await self._ready(deadline_s, to_write=True)
            failure = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if failure:
            raise OSError(failure, os.strerror(failure))
        secure = self._socket = tls.wrap_socket(
            self._socket, server_hostname=name, do_handshake_on_connect=False
        )
        while True:
            try:
                secure.do_handshake()
                break
            except ssl.SSLWantReadError:
                await self._ready(deadline_s)
        settings = _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SETTING, _OUR_WINDOW))
        self._write(_PREFACE + settings + _frame(_WINDOW, 0, 0, _OUR_WINDOW.to_bytes(4)))
        while not self._heard_s and not self.ended.done():
            await self._ready(deadline_s)
            self._read()
        if not self.ended.done():
            self._write(_frame(_HEADERS, _END_HEADERS, _CALL, _headers(name, token)))
            self._loop.add_reader(secure.fileno(), self._read)
            self._keep_alive()

    @property
    def is_writing(self) -> bool:
        return bool(self._unframed or self._unsent)

    def send(self, message: bytes) -> None:
        self._unframed += struct.pack(">BI", 0, len(message)) + message
        self._send_data()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    async def _ready(self, deadline_s: float, to_write: bool = False) -> None:
        """An answer that is there counts, however late this busy process comes to look."""
        loop, descriptor = self._loop, self._socket.fileno()
        outcome: asyncio.Future[bool] = loop.create_future()

        def settle(is_ready: bool) -> None:
            if not outcome.done():
                outcome.set_result(is_ready)

        (loop.add_writer if to_write else loop.add_reader)(descriptor, settle, True)
        timer = loop.call_at(deadline_s, settle, False)
        try:
            if not await outcome:
                raise TimeoutError
        finally:
            timer.cancel()
            (loop.remove_writer if to_write else loop.remove_reader)(descriptor)

    def _end(self, cause: str) -> None:
        if not self.ended.done():
            self.ended.set_result(cause)

    def _keep_alive(self) -> None:
        left_s = self._heard_s + _PING_S - time.monotonic()
        if self._pinged:
            self._end("a ping went unanswered")
        elif left_s <= 0:
            self._pinged, left_s = True, _PING_S
            self._write(_frame(_PING, 0, 0, bytes(8)))
        self._timer = self._loop.call_later(left_s, self._keep_alive)

    def _write(self, data: bytes) -> None:
        """What the socket won't take goes with the next write: a ping's at the latest."""
        self._unsent += data
        try:
            while self._unsent:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except ssl.SSLWantWriteError:
            pass
        except OSError:
            self._end("the connection broke")

    def _send_data(self) -> None:
        while (size := min(len(self._unframed), _MAX_FRAME, *self._windows)) > 0:
            self._write(_frame(_DATA, 0, _CALL, self._unframed[:size]))
            self._unframed = self._unframed[size:]
            self._windows = [window - size for window in self._windows]

    def _read(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
        except ssl.SSLWantReadError:
            return
        except OSError:
            data = b""
        if not data:
            self._end("the connection broke")
            return
        self._heard_s, self._pinged = time.monotonic(), False
        frames = self._frames + data
        while len(frames) >= 9 and len(frames) >= (end := 9 + int.from_bytes(frames[:3])):
            self._take(frames[3], frames[4], int.from_bytes(frames[5:9]), frames[9:end])
            frames = frames[end:]
        self._frames = frames
        self._send_data()

    def _take(self, kind: int, flags: int, stream: int, body: bytes) -> None:
        if kind == _DATA:
            data = self._messages + body
            while len(data) >= 5 and len(data) >= (end := 5 + int.from_bytes(data[1:5])):
                self._on_message(data[5:end])
                data = data[end:]
            self._messages = data
        elif kind == _WINDOW:
            self._windows[stream] += int.from_bytes(body)
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, 0, body))
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(struct.iter_unpack(">HI", body))
            window = settings.get(_INITIAL_WINDOW_SETTING, self._initial_window)
            self._windows[_CALL] += window - self._initial_window
            self._initial_window = window
            self._write(_frame(_SETTINGS, _ACK, 0, b""))
        elif kind == _HEADERS and not flags & _END_STREAM:
            self._on_admitted()
        elif kind in (_HEADERS, _RESET, _GO_AWAY):
            self._end("the operator ended the call")


def _frame(kind: int, flags: int, stream: int, body: bytes) -> bytes:
    return len(body).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + body


def _headers(authority: str, token: str) -> bytes:
    headers = {
        ":method": "POST",
        ":scheme": "https",
        ":path": CONNECT_METHOD,
        ":authority": authority,
        "content-type": "application/grpc",
        "te": "trailers",
        TOKEN_KEY: f"Bearer {token}",
    }
    return b"".join(b"\0" + _literal(name) + _literal(value) for name, value in headers.items())


def _literal(text: str) -> bytes:
    """An HPACK string without Huffman coding (RFC 7541, 5.1 and 5.2)."""
    if (size := len(text)) < 0x7F:
        return bytes([size]) + text.encode()
    head, size = bytearray([0x7F]), size - 0x7F
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + text.encode()
