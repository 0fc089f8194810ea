"""An HTTP proxy in front of the real API server, to inject faults that it won't show on demand."""

import contextlib
import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_GONE = {"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}}


def write_kubeconfig(path, server, token, authority=None):
    cluster = {"server": server} | ({"certificate-authority": str(authority)} if authority else {})
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    fresh = path.with_suffix(".new")
    fresh.write_text(json.dumps(config))
    return fresh.replace(path)


class FaultyApi(ThreadingHTTPServer):
    def __init__(self, cluster, folder):
        self.watches = []
        """A dict for each open watch. With "stalled" set, it stays open and delivers nothing."""
        self.stall_new_watches = False
        self.lists_allowed = threading.Event()
        self.lists_allowed.set()
        self.kubeconfig = folder / "faulty-kubeconfig"
        self.tls = cluster.api.tls
        with cluster.entered():  # The thread, and those that it starts, stay in the namespace.
            super().__init__(("127.0.0.1", 0), _Handler)
            threading.Thread(target=self.serve_forever, daemon=True).start()
        self.rotate_token("first")

    def __exit__(self, *_):
        self.lists_allowed.set()
        self.shutdown()
        self.server_close()

    def rotate_token(self, token):
        """Accept only this token from now on."""
        write_kubeconfig(self.kubeconfig, f"http://127.0.0.1:{self.server_port}", token)
        self.token = token

    def stall_watches(self):
        for watch in self.watches:
            watch["stalled"] = True

    def expire_watches(self):
        """End each watch with a 410."""
        for watch in list(self.watches):
            self.watches.remove(watch)
            with contextlib.suppress(OSError, ValueError):
                watch["client"].write(json.dumps(_GONE).encode() + b"\n")


class _Handler(BaseHTTPRequestHandler):
    def _forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") != f"Bearer {self.server.token}":
            self.send_error(401)
            return
        if self.command == "GET" and "/profilingpolicies?" in self.path:
            self.server.lists_allowed.wait()
        headers = {key: value for key in ("Accept", "Content-Type") if (value := self.headers[key])}
        upstream = http.client.HTTPSConnection("127.0.0.1", 6443, context=self.server.tls)
        with contextlib.closing(upstream), contextlib.suppress(OSError, http.client.HTTPException):
            upstream.request(self.command, self.path, body or None, headers)
            response = upstream.getresponse()
            self.send_response(response.status)
            self.send_header("Content-Type", response.getheader("Content-Type"))
            self.end_headers()
            watch = {"stalled": False, "client": self.wfile, "path": self.path}
            if "watch=true" in self.path:
                watch["stalled"] = self.server.stall_new_watches
                self.server.watches.append(watch)
            for line in response:
                if not watch["stalled"]:
                    self.wfile.write(line)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _forward

    def log_message(self, *_):
        pass
