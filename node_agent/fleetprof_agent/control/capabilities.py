"""Gives up, for good, the capabilities that the agent does not need on this node.

The chart grants what any node may need. Debian's and Ubuntu's kernels ask for SYS_ADMIN at every
perf_event_open. CRI-O lets only its holders make that call, but it picks the seccomp profile as the
container starts, so there the capability can go. No version tells which case this is: the agent
takes a capability out of effect, tries what it is for, and keeps it only if that fails.

Capabilities belong to a thread, so this must come before the second one starts. Root gets them all
back at an exec unless no_new_privs is set, which unlike the bounding set takes no SETPCAP.
"""

import contextlib
import enum
import os
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fleetprof_agent.bpfload.libbpf import load_program
from fleetprof_agent.collectors.oncpu.timers import Timer
from fleetprof_agent.collectors.perf_events import SUPPORTED_ARCHITECTURES
from fleetprof_agent.symbols.kallsyms import kernel_symbols_problem
from fleetprof_agent.system import host
from fleetprof_agent.system.privileges import forbid_new_privileges, prctl, set_capabilities
from fleetprof_agent.system.problems import ProblemError

_PR_CAPBSET_DROP = 24
_FIRST_UNPRIVILEGED_PORT = 1024
_RETURN_ZERO = struct.pack("<B7xB7x", 0xB7, 0x95)


class Capability(enum.IntFlag):
    """Those that the agent can have a use for. docs/security.md says which."""

    DAC_OVERRIDE = 1 << 1
    DAC_READ_SEARCH = 1 << 2
    KILL = 1 << 5
    SETGID = 1 << 6
    SETUID = 1 << 7
    NET_BIND_SERVICE = 1 << 10
    IPC_LOCK = 1 << 14
    SYS_PTRACE = 1 << 19
    SYS_ADMIN = 1 << 21
    SYSLOG = 1 << 34
    PERFMON = 1 << 38
    BPF = 1 << 39
    CHECKPOINT_RESTORE = 1 << 40


def _read_sysctls() -> list[bytes]:
    paths = (Path("/proc/sys/kernel", name) for name in ("perf_event_paranoid", "kptr_restrict"))
    return [path.read_bytes() for path in paths if path.exists()]


@dataclass
class Kept:
    held_before: int
    held: int
    """By any thread."""
    reasons: Mapping[Capability, str]
    """For each that was tried and kept, what failed without it."""
    earlier_threads: int
    """Those that were there already, and so have given up nothing."""
    _enough_under: list[bytes] = field(default_factory=_read_sysctls)
    """A trial loads a program, which an audit log records. So it waits for these to change."""

    def __str__(self) -> str:
        names = sorted(str(each.name) for each in Capability if each & self.held)
        dropped = (self.held_before & ~self.held).bit_count()
        sentences = [f"kept {', '.join(names) or 'none'}, and dropped {dropped}"]
        sentences += [f"Without {each.name}, {why}" for each, why in self.reasons.items()]
        if self.earlier_threads:
            sentences.append("A library has started threads, which keep all that they had")
        return ". ".join(sentences)

    def need_of_restart(self) -> str | None:
        """Only a new process can have one again, as after perf_event_paranoid is raised."""
        dropped, sysctls = self.held_before & ~self.held, _read_sysctls()
        if sysctls == self._enough_under:
            return None
        if dropped & Capability.SYS_ADMIN and _is_a_timer_refused():
            return "the kernel now asks for SYS_ADMIN, which the agent has dropped; restart it"
        if dropped & Capability.SYSLOG and _why_no_kernel_names():
            return "the kernel now asks for SYSLOG, which the agent has dropped; restart it"
        self._enough_under = sysctls
        return None


def drop_unneeded(state_dir: Path | None = None, port: int = 0) -> Kept:
    """`state_dir` is a folder that it is going to write, and `port` one to listen on."""
    held_before = _of_all_threads()
    permitted = _permitted(Path("/proc/thread-self/status"))
    kept, reasons = permitted & sum(Capability), {}
    trials: dict[Capability, Callable[[], str | None]] = {
        Capability.SYS_ADMIN: _why_no_sampling,
        Capability.SYSLOG: _why_no_kernel_names,
        Capability.DAC_OVERRIDE: lambda: _why_no_files(kept, state_dir),
        Capability.NET_BIND_SERVICE: lambda: _why_no_port(port),
    }
    for capability, trial in trials.items():
        if kept & capability:
            set_capabilities(kept & ~int(capability), permitted)
            if why := trial():
                reasons[capability] = why
            else:
                kept &= ~int(capability)
    set_capabilities(permitted, permitted)
    for number in range(permitted.bit_length()):
        if not kept >> number & 1:
            with contextlib.suppress(PermissionError):
                prctl(_PR_CAPBSET_DROP, number)
    forbid_new_privileges()
    set_capabilities(kept, kept)
    return Kept(held_before, _of_all_threads(), reasons, len(os.listdir("/proc/self/task")) - 1)


def _why_no_sampling() -> str | None:
    """SYS_ADMIN also stands in for BPF, PERFMON and CHECKPOINT_RESTORE."""
    try:
        _open_a_timer()
    except (OSError, ProblemError) as error:
        return f"sampling fails ({getattr(error, 'strerror', error)})"
    try:
        next(Path("/proc/self/map_files").iterdir()).stat()
    except OSError as error:
        return f"/proc/PID/map_files can't be followed ({error.strerror})"
    return None


def _is_a_timer_refused() -> bool:
    try:
        _open_a_timer()
    except (OSError, ProblemError) as error:
        return isinstance(error, PermissionError)
    return False


def _open_a_timer() -> None:
    if os.uname().machine not in SUPPORTED_ARCHITECTURES:
        return
    program_fd = load_program("fp_trial", _RETURN_ZERO)
    try:
        Timer(program_fd, 1, host.read_limits().cpus[0]).close()
    finally:
        os.close(program_fd)


def _why_no_kernel_names() -> str | None:
    return "/proc/kallsyms shows no addresses" if kernel_symbols_problem() else None


def _why_no_files(kept: int, state_dir: Path | None) -> str | None:
    if not kept & Capability.DAC_READ_SEARCH:
        return "other users' binaries can't be read"
    if state_dir is None:
        return None
    nearest = next(each for each in (state_dir, *state_dir.absolute().parents) if each.exists())
    return None if os.access(nearest, os.W_OK, effective_ids=True) else f"{nearest} is not writable"


def _why_no_port(port: int) -> str | None:
    return f"port {port} may be refused" if 0 < port < _FIRST_UNPRIVILEGED_PORT else None


def _permitted(status: Path) -> int:
    (digits,) = re.findall(rb"^CapPrm:\s*(\w+)", status.read_bytes(), re.MULTILINE)
    return int(digits, 16)


def _of_all_threads() -> int:
    held = 0
    for status in Path("/proc/self/task").glob("*/status"):
        with contextlib.suppress(OSError):
            held |= _permitted(status)
    return held
