"""Requests for a service, over loopback or a Unix socket.

`/catalog` sorts and renders, `/order` adds up and hashes, and `/search` matches and throws. All
allocate. Each `season` brings other types to the same hot code, so the JIT must discard its work.
`/collections` says how often the collector has run.
"""

import contextlib
import http.client
import re
import socket
import struct
from collections.abc import Callable
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools.shops.commands import SOCKET

PAGES = ("catalog", "order", "search")
SEASONS = 3
_TIMEOUT_S = 120
_HEADER = struct.Struct(">BBHHBx")
_BEGIN, _END, _PARAMS, _STDIN, _STDOUT = 1, 3, 4, 5, 6


class Customer:
    def __init__(self, port: int | None, folder: Path, seen_as: Path) -> None:
        self._http = http.client.HTTPConnection("127.0.0.1", port, _TIMEOUT_S) if port else None
        self._socket, self._script = folder / SOCKET, seen_as / "service.php"

    @classmethod
    def once_ready(cls, output: str, folder: Path, seen_as: Path) -> "Customer | None":
        """`output` is what the service has printed, and `seen_as` its own name for the folder."""
        if said := re.search(r"ready on port (\d+)\n", output):
            return cls(int(said[1]), folder, seen_as)
        with socket.socket(socket.AF_UNIX) as probe:
            return None if probe.connect_ex(str(folder / SOCKET)) else cls(None, folder, seen_as)

    def close(self) -> None:
        if self._http:
            self._http.close()

    def shop(self, progress: Callable[[], float]) -> None:
        """Goes through the seasons, until `progress` reaches 1."""
        while (done := progress()) < 1:
            for page in PAGES:
                self.get(page, int(done * SEASONS))

    def get(self, page: str, season: int = 0) -> bytes:
        if self._http:
            self._http.request("GET", f"/{page}?season={season}", None, {"Accept-Encoding": "gzip"})
            response = self._http.getresponse()
            is_good, body = response.status == 200, response.read()
        else:
            head, _, body = self._ask_by_fastcgi(page, f"season={season}").partition(b"\r\n\r\n")
            is_good = not re.search(rb"Status: [^2]", head) and b"Fatal error" not in body
        if not is_good or not body:
            raise FleetprofError(f"/{page} failed: {body[:2000]!r}")
        return body

    def _ask_by_fastcgi(self, page: str, query: str) -> bytes:
        variables = {
            "SCRIPT_FILENAME": str(self._script),
            "REQUEST_METHOD": "GET",
            "REQUEST_URI": f"/{page}?{query}",
            "QUERY_STRING": query,
        }
        pairs = b"".join(bytes([len(k), len(v)]) + (k + v).encode() for k, v in variables.items())
        as_responder = struct.pack(">H6x", 1)
        records = [(_BEGIN, as_responder), (_PARAMS, pairs), (_PARAMS, b""), (_STDIN, b"")]
        with contextlib.ExitStack() as stack:
            peer = stack.enter_context(socket.socket(socket.AF_UNIX))
            peer.settimeout(_TIMEOUT_S)
            peer.connect(str(self._socket))
            peer.sendall(b"".join(_HEADER.pack(1, kind, 1, len(x), 0) + x for kind, x in records))
            stream, reply, kind = stack.enter_context(peer.makefile("rb")), b"", 0
            while kind != _END:
                _, kind, _, size, padding = _HEADER.unpack(stream.read(_HEADER.size))
                content = stream.read(size + padding)[:size]
                reply += content if kind == _STDOUT else b""
            return reply
