"""Drives a real, headless Chromium through its DevTools pipe, for tests and benchmarks."""

import contextlib
import itertools
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from fleetprof.errors import FleetprofError
from tools import host

_PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
_NAMED_KEYS = {
    "Enter": 13,
    "Escape": 27,
    "ArrowLeft": 37,
    "ArrowUp": 38,
    "ArrowRight": 39,
    "ArrowDown": 40,
}


def find_browser() -> str | None:
    return next(filter(None, map(host.find_program, _PROGRAMS)), None)


class Browser(contextlib.ExitStack):
    """One tab. `events` holds what it has reported since the last `open`."""

    def __init__(self) -> None:
        super().__init__()
        if not (program := find_browser()):
            raise FleetprofError("Chromium is not installed; `make test` sets it up on Debian")
        folder = self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        flags = [*_FLAGS, f"--user-data-dir={folder}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # It reads from descriptor 3 and writes to 4, and exits when they close.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1 </dev/null', "sh"]
        self._process = self.enter_context(
            subprocess.Popen(
                [*shell, program, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        )
        self._ids, self._unread = itertools.count(1), b""
        self._session: dict[str, str] = {}
        self.events: list[dict[str, Any]] = []
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def open(self, path: Path, width: int = 1280, height: int = 800, dark: bool = False) -> None:
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.call("Emulation.setEmulatedMedia", features=[scheme])
        self.events.clear()
        self.call("Page.navigate", url=path.absolute().as_uri())
        while not any(event.get("method") == "Page.loadEventFired" for event in self.events):
            self.events.append(self._receive())

    def value(self, expression: str) -> Any:
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        if "exceptionDetails" in reply:
            raise FleetprofError(f"{expression}: {reply['result'].get('description')}")
        return reply["result"].get("value")

    def point(self, x: float, y: float, click: bool = False) -> None:
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        for kind in ("mousePressed", "mouseReleased") if click else ():
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def press(self, *keys: str) -> None:
        for key in keys:
            code = _NAMED_KEYS.get(key)
            detail = {"windowsVirtualKeyCode": code} if code else {"text": key}
            self.call("Input.dispatchKeyEvent", type="keyDown", key=key, **detail)
            self.call("Input.dispatchKeyEvent", type="keyUp", key=key)

    def call(self, method: str, **parameters: Any) -> dict[str, Any]:
        assert self._process.stdin is not None
        request = {"id": next(self._ids), "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != request["id"]:
            self.events.append(message)
        if "error" in message:
            raise FleetprofError(f"{method}: {message['error']}")
        return dict(message["result"])

    def _receive(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        while b"\0" not in self._unread:
            if not (chunk := os.read(self._process.stdout.fileno(), 1 << 20)):
                raise FleetprofError("Chromium has exited")
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return dict(json.loads(message))
