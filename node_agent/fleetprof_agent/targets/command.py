"""A command that is started to be profiled, in a cgroup of its own so that its children count."""

import contextlib
import os
import re
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from fleetprof.errors import BadInputError
from fleetprof_agent.process.stat import read_cgroup
from fleetprof_agent.system.cgroups import CgroupTree

_TERMINATE_WAIT_S = 3.0
_INTERPRETER = re.compile(rb"#!\s*(?:\S*/env\s+(?:-S\s*)?)?(\S+)")


class HeldCommand:
    """Forks, so make it before any thread. The command does not begin until `release`.

    It enters its cgroup only then, or an off-CPU profile would show how it waited for that.
    """

    def __init__(self, argv: Sequence[str], cgroup_root: str | None) -> None:
        program = shutil.which(argv[0])
        if program is None:
            raise BadInputError(f"cannot run {argv[0]!r}: no such command, or it is not executable")
        gate, self._gate = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            os.close(self._gate)
            _run_when_released(gate, program, argv)
        os.close(gate)
        self.files = _files_of(program)
        """Those that it is known to map."""
        self.exit_status: int | None = None
        self._tree = CgroupTree.find()
        self.cgroup = self._enclose(cgroup_root or read_cgroup(os.getpid()))
        """None where none could be made. Only the command's own process can be followed then."""

    def release(self) -> None:
        members = self._members_of(self.cgroup) if self.cgroup else ""
        os.write(self._gate, b"!" + os.fsencode(members))

    def has_exited(self) -> bool:
        if self.exit_status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.exit_status = os.waitstatus_to_exitcode(status) if pid else None
        return self.exit_status is not None

    def close(self) -> None:
        """Ends the command if it still runs. Children that outlive it are left running."""
        os.close(self._gate)
        for number in (signal.SIGTERM, signal.SIGKILL):
            deadline_s = time.monotonic() + _TERMINATE_WAIT_S
            if not self.has_exited():
                os.kill(self.pid, number)
            while not self.has_exited() and time.monotonic() < deadline_s:
                time.sleep(0.01)
        if self._tree and self.cgroup:
            self._tree.dissolve(self.cgroup)

    def _enclose(self, parent: str | None) -> str | None:
        if self._tree is None or parent is None or "/.." in parent:
            return None
        path = f"{parent.rstrip('/')}/fleetprof-record-{self.pid}"
        try:
            self._tree.folder(path).mkdir()
            self._members_of(path).write_text(str(self.pid))
        except OSError:
            self._tree.dissolve(path)
            return None
        with contextlib.suppress(OSError):
            self._members_of(read_cgroup(os.getpid()) or path).write_text(str(self.pid))
        return path

    def _members_of(self, cgroup: str) -> Path:
        assert self._tree
        return self._tree.folder(cgroup) / "cgroup.procs"


def _files_of(program: str) -> tuple[str, ...]:
    """Of a script, those of its interpreter."""
    libraries = []
    with contextlib.suppress(OSError, subprocess.TimeoutExpired), open(program, "rb") as file:
        if script := _INTERPRETER.match(file.readline(256)):
            program = shutil.which(os.fsdecode(script[1])) or program
        listed = subprocess.run(["ldd", program], capture_output=True, timeout=5, check=False)
        libraries = [os.fsdecode(each) for each in re.findall(rb"=> (/.*) \(0x", listed.stdout)]
    return tuple(map(os.path.realpath, (program, *libraries)))


def _run_when_released(gate: int, program: str, argv: Sequence[str]) -> None:
    try:
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        if message := os.read(gate, select.PIPE_BUF):
            if members := message[1:]:
                os.write(os.open(members, os.O_WRONLY), b"0")
            os.execv(program, list(argv))
    except OSError as error:
        with contextlib.suppress(OSError):
            os.write(2, f"fleetprof: cannot run {argv[0]!r}: {error.strerror}\n".encode())
    finally:
        os._exit(127)
