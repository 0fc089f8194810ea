"""Stripped programs with separate debug files, and a static bucket that serves such files."""

import contextlib
import functools
import http.server
import subprocess
import threading

from tests.support.puppet import build_id_of


def split(program, link=False):
    """Strips the program, and returns its debug file, which lies in a folder beside it."""
    debug = program.parent / "split" / f"{program.name}.debug"
    debug.parent.mkdir(exist_ok=True)
    subprocess.run(["objcopy", "--only-keep-debug", program, debug], check=True)
    linking = [f"--add-gnu-debuglink={debug}"] if link else []
    subprocess.run(["objcopy", "--strip-all", *linking, program], check=True)
    return debug


def place(file, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    return file.rename(destination)


def by_build_id(program):
    digits = build_id_of(program)
    return f".build-id/{digits[:2]}/{digits[2:]}.debug"


class _Static(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        with contextlib.suppress(ConnectionError):
            (self.server.fault or http.server.SimpleHTTPRequestHandler.do_GET)(self)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def bucket(folder):
    """A plain file server on loopback. Set its `fault` to answer in some other way."""
    handler = functools.partial(_Static, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.requests, server.fault = [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
