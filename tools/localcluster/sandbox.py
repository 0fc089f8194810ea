"""A network namespace, the services that run in it, and a folder that records them.

Nothing is kept in memory that a later command needs: `Sandbox(folder)` finds a running sandbox
again, or what a crash left of it.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import host
from tools.localcluster.processes import Process
from tools.localcluster.reaper import CGROUP_LIST, remove_cgroups
from tools.waiting import wait_for

_REAPER = "reaper"
_CLONE_NEWNET = 0x40000000
_LOG_TAIL_LINES = 15


def missing_privilege() -> str | None:
    """Why this process can't make a sandbox, if it can't."""
    if host.has_capability(host.CAP_SYS_ADMIN) and host.has_capability(host.CAP_NET_ADMIN):
        return None
    return "a local cluster needs root on Linux, with CAP_SYS_ADMIN and CAP_NET_ADMIN"


class Sandbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._children: list[subprocess.Popen[bytes]] = []

    def open(self, *, temporary: bool) -> None:
        """Make the namespace. A temporary sandbox ends with this process, folder and all."""
        if reason := missing_privilege():
            raise FleetprofError(reason)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        for name in ("pids", "logs"):
            (self.folder / name).mkdir()
        argv = ["unshare", "--net", sys.executable, "-m", "tools.localcluster.reaper"]
        argv.append(str(self.folder))
        self.log(_REAPER).write_text("")
        self._spawn(_REAPER, [*argv, str(os.getpid())] if temporary else argv, {})
        self.wait_until(_REAPER, lambda: "ready\n" in self.log(_REAPER).read_text())
        host.run(self.command([host.find_program("ip") or "ip", "link", "set", "lo", "up"]))

    def close(self) -> None:
        """Stop the services, newest first, and then the reaper. Safe to repeat."""
        for name in self.services():
            self.stop(name)
        self.stop(_REAPER, grace_s=60)
        remove_cgroups(self.folder)

    def start(
        self, name: str, argv: Sequence[str | Path], environment: Mapping[str, str] | None = None
    ) -> None:
        self._spawn(name, self.command(argv), environment or {})

    def stop(self, name: str, grace_s: float = 10) -> None:
        if process := self.process(name):
            process.stop(grace_s)
        (self.folder / "pids" / name).unlink(missing_ok=True)
        self._children = [child for child in self._children if child.poll() is None]

    def services(self) -> list[str]:
        """The names of those started and not stopped, newest first."""
        records = sorted(self.folder.glob("pids/*"), key=lambda path: -path.stat().st_mtime_ns)
        return [record.name for record in records if record.name != _REAPER]

    def process(self, name: str) -> Process | None:
        return Process.read(self.folder / "pids" / name)

    def reaper(self) -> Process:
        if process := self.process(_REAPER):
            return process
        raise FleetprofError(f"the cluster in {self.folder} is not running")

    def is_open(self) -> bool:
        return self.process(_REAPER) is not None

    def log(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"

    def wait_until(self, name: str, is_ready: Callable[[], bool], timeout_s: float = 120) -> None:
        """Wait for a service to be ready. If it exits or never is, the error quotes its log."""
        try:
            wait_for(lambda: not self.process(name) or is_ready(), timeout_s)
            if self.process(name):
                return
            problem = "exited"
        except TimeoutError:
            problem = f"was not ready after {timeout_s:g} s"
        tail = self.log(name).read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
        raise FleetprofError("\n  ".join([f"{name} {problem}. Its log ends:", *tail]))

    def make_cgroup(self, path: Path) -> None:
        """Make a cgroup that is removed with the sandbox."""
        path.mkdir()
        with (self.folder / CGROUP_LIST).open("a") as listing:
            listing.write(f"{path}\n")

    def command(self, argv: Sequence[str | Path]) -> list[str]:
        """`argv`, wrapped to run in the namespace under the PID that the caller sees."""
        return ["nsenter", f"--net={self._namespace()}", "--", *map(str, argv)]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Move the calling thread into the namespace. Sockets opened there stay there."""
        with open("/proc/thread-self/ns/net") as home, open(self._namespace()) as inside:
            _set_network_namespace(inside.fileno())
            try:
                yield
            finally:
                _set_network_namespace(home.fileno())

    def _namespace(self) -> str:
        return f"/proc/{self.reaper().pid}/ns/net"

    def _spawn(self, name: str, argv: list[str], environment: Mapping[str, str]) -> None:
        # A session of its own keeps Ctrl-C from ending services out of order.
        with self.log(name).open("ab") as log:
            child = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=host.CHECKOUT,
                env={**os.environ, **environment},
                start_new_session=True,
            )
        self._children.append(child)
        Process.of(child.pid).write(self.folder / "pids" / name)


def _set_network_namespace(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        number = ctypes.get_errno()
        raise OSError(number, f"setns: {os.strerror(number)}")
