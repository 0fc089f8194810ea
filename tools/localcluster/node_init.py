"""A node's first process: it walls the node in, then keeps the node's services running.

It starts as PID 1 of a new PID namespace, so the kernel ends the whole node when it ends. It makes
the other namespaces itself. Its parent, `unshare`, thereby stays in the cluster's network
namespace, where the reaper finds it.

Of the machine, the node can write no setting: /sys and /proc/sys are read-only but for its own
network's part and its own cgroups.
"""

import contextlib
import ctypes
import json
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

OWN_FOLDER = Path("/run/node")
"""Where a node sees its folder, whose real path may be under one that the node covers."""
PROGRAMS = Path("/run/bin")
CGROUP_MOUNT = Path("/sys/fs/cgroup")

_NEW_NAMESPACES = {
    "mount": 0x00020000,
    "cgroup": 0x02000000,
    "uts": 0x04000000,
    "ipc": 0x08000000,
    "net": 0x40000000,
}
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE = 1, 1 << 5, 1 << 12, 1 << 14
_PRIVATE, _SHARED = 1 << 18, 1 << 20

# The kubelet sets these for the whole machine unless it finds them set already.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")


def _mount(source: object, target: object, kind: str = "", flags: int = 0, data: str = "") -> None:
    names = [os.fsencode(str(each)) for each in (source, target, kind)]
    _check(_libc.mount(*names, ctypes.c_ulong(flags), data.encode() or None), f"mount {target}")


def _opened(path: object) -> str:
    """A name for `path` that still leads to it when it has been covered."""
    return f"/proc/self/fd/{os.open(str(path), os.O_PATH)}"


def _make_folders(folder: Path, programs: dict[str, str]) -> None:
    own = _opened(folder)
    sources = {name: _opened(path) for name, path in programs.items()}
    _mount("tmpfs", "/run", "tmpfs", data="mode=755")
    for path in (OWN_FOLDER, PROGRAMS):
        path.mkdir()
    _mount(own, OWN_FOLDER, flags=_BIND)
    for name, source in sources.items():
        (PROGRAMS / name).touch()
        _mount(source, PROGRAMS / name, flags=_BIND)
    for name in ("lib", "log"):
        _mount(OWN_FOLDER / name, f"/var/{name}", flags=_BIND)


def _shield_settings() -> None:
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    _mount("/proc/sys/net", "/proc/sys/net", flags=_BIND)
    _mount("/proc/sys", "/proc/sys", flags=_BIND | _RECURSIVE)
    _mount("", "/proc/sys", flags=_BIND | _REMOUNT | _READ_ONLY)
    for name, value in _KUBELET_SYSCTLS.items():
        dummy, real = Path("/run", name.replace("/", ".")), Path("/proc/sys", name)
        if real.exists():
            dummy.write_text(f"{value}\n")
            _mount(dummy, real, flags=_BIND)


def _mount_cgroups(hierarchies: list[dict[str, str]]) -> None:
    """Mount the hierarchies as the machine does. In our cgroup namespace they show only us."""
    # Detached, not covered: the kubelet and runc would still find them in the mount table.
    _check(_libc.umount2(b"/sys", 2), "unmount /sys")
    _mount("sysfs", "/sys", "sysfs", _READ_ONLY)
    if all(Path(each["mount"]) != CGROUP_MOUNT for each in hierarchies):
        _mount("tmpfs", CGROUP_MOUNT, "tmpfs", data="mode=755")
    for each in hierarchies:
        mount = Path(each["mount"])
        mount.mkdir(exist_ok=True)
        _mount(each["kind"], mount, each["kind"], data=each["controllers"])
        if "," in mount.name:
            for controller in mount.name.split(","):
                mount.with_name(controller).symlink_to(mount.name)


def _join(hierarchies: list[dict[str, str]], cgroup: str) -> None:
    for each in hierarchies:
        Path(each["mount"], cgroup, "cgroup.procs").write_text("0")


def _start(name: str, plan: dict[str, Any]) -> int:
    if pid := os.fork():
        return pid
    try:
        log = os.open(f"/var/log/{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        for descriptor in (1, 2):
            os.dup2(log, descriptor)
        _join(plan["hierarchies"], f"system.slice/{name}.service")
        os.execv(PROGRAMS / name, [name, *plan["services"][name]])
    except OSError as error:
        print(f"could not start {name}: {error}", file=sys.stderr, flush=True)
    os._exit(1)


def _run(folder: Path) -> None:
    if os.getpid() != 1:
        sys.exit("a node must be started in a new PID namespace")
    plan = json.loads((folder / "plan.json").read_text())
    hierarchies = plan["hierarchies"]
    # /proc is still the machine's, so it gives our PID as the cluster knows it.
    outer_pid = os.readlink("/proc/self")
    _join(hierarchies, plan["cgroup"])
    _check(_libc.unshare(sum(_NEW_NAMESPACES.values())), "unshare")
    socket.sethostname(plan["name"])
    _mount("", "/", flags=_RECURSIVE | _PRIVATE)
    _mount("proc", "/proc", "proc")
    _make_folders(folder, plan["programs"])
    _shield_settings()
    _mount_cgroups(hierarchies)
    _join(hierarchies, "init.scope")
    # The kubelet wants its mounts to propagate. They were made private first, so only to pods.
    _mount("", "/", flags=_RECURSIVE | _SHARED)
    os.chdir("/")
    os.environ["PATH"] = f"{PROGRAMS}:{plan['search_path']}"
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]

    (OWN_FOLDER / "pid").write_text(outer_pid)
    while not (OWN_FOLDER / "connected").exists():
        time.sleep(0.02)
    running = {_start(name, plan): name for name in plan["services"]}
    while True:
        # Every orphan on the node is ours to reap.
        pid, status = os.wait()
        with contextlib.suppress(KeyError):
            name = running.pop(pid)
            print(f"{name} ended with {os.waitstatus_to_exitcode(status)}", flush=True)
            time.sleep(1)
            running[_start(name, plan)] = name


if __name__ == "__main__":
    _run(Path(sys.argv[1]))
