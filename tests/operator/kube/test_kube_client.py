"""What the `kubernetes` package would do by itself, and neither client may. On loopback."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fleetprof.kube.errors import ApiError
from fleetprof_client.kube.cluster import Access, Cluster
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.metrics import Metrics
from tests.support.faulty_api import write_kubeconfig


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.paths.append(self.path)
        status = 200 if self.headers["Authorization"] == f"Bearer {server.token}" else 401
        if self.path == "/slow":
            server.may_answer.wait()
        self.send_response(307 if "moved" in self.path else status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:

        def accept_only(token):
            server.token, url = token, f"http://127.0.0.1:{server.server_port}"
            server.kubeconfig = str(write_kubeconfig(tmp_path / "config", url, token))

        server.paths, server.may_answer, server.accept_only = [], threading.Event(), accept_only
        accept_only("first")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def with_kube(server, work):
    async def main():
        kube = Kube(Credentials(server.kubeconfig), Metrics())
        try:
            return await work(kube)
        finally:
            await kube.close()

    return asyncio.run(main())


def test_neither_client_follows_a_redirect(server):
    with pytest.raises(ApiError, match="307"):
        with_kube(server, lambda kube: kube.request("GET", "/moved"))
    with pytest.raises(ApiError) as refusal:
        Cluster(server.kubeconfig, None).call(Access("get", "moved"))
    assert refusal.value.status == 307
    assert len(server.paths) == 2


def test_a_new_login_does_not_end_the_requests_of_the_old_one(server):
    async def work(kube):
        slow = asyncio.create_task(kube.request("GET", "/slow"))
        while not server.paths:
            await asyncio.sleep(0.01)
        server.accept_only("second")
        renewed = await kube.request("GET", "/quick")
        server.may_answer.set()
        return renewed, await slow

    assert with_kube(server, work) == ({}, {})
    assert server.paths == ["/slow", "/quick", "/quick"]
