"""The process that holds a sandbox's network namespace, and clears up after it.

The namespace has no name and no mount, so it ends with its last process. The reaper waits for
SIGTERM or for its owner to die, however that comes about. Then it kills whatever still runs in
the namespace, and removes the sandbox's cgroups and, if it had an owner, its folder.
"""

import contextlib
import errno
import functools
import os
import select
import shutil
import signal
import sys
from pathlib import Path

from tools.localcluster.processes import in_network_namespace
from tools.waiting import wait_for

CGROUP_LIST = "cgroups"


def remove_cgroups(folder: Path) -> None:
    """Remove the cgroups that the sandbox in `folder` made, with those below them."""
    listing = folder / CGROUP_LIST
    if not listing.exists():
        return
    cgroups = [Path(line) for line in listing.read_text().splitlines()]
    # runc freezes a container for a moment, and under v1 a frozen process can't die.
    for path in (Path(path) for each in cgroups for path, _, _ in os.walk(each)):
        with contextlib.suppress(OSError), (path / "freezer.state").open("r+") as state:
            state.write("THAWED")
    for path in cgroups:
        # A cgroup stays busy for a moment after its last process has exited.
        wait_for(functools.partial(_try_to_remove, path), 60, f"{path} to empty")
    listing.unlink()


def _try_to_remove(cgroup: Path) -> bool:
    try:
        # A node that is still dying may have added to it.
        for path, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(path)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOENT):
            raise
    return not cgroup.exists()


def _reap(folder: Path, owner: int | None, host_namespace: str) -> None:
    namespace = os.readlink("/proc/self/ns/net")
    if namespace == host_namespace:
        sys.exit("the reaper must be started in a new network namespace")

    signalled, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    ends = [signalled] if owner is None else [signalled, os.pidfd_open(owner)]
    print("ready", flush=True)
    select.select(ends, [], [])

    # The owner shows up in the namespace while its main thread has entered it.
    spared = (os.getpid(), owner)
    while rest := [each for each in in_network_namespace(namespace) if each.pid not in spared]:
        for process in rest:
            process.stop(grace_s=0)
    remove_cgroups(folder)
    if owner is not None:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    parent = os.getppid()
    _reap(
        Path(sys.argv[1]),
        owner=int(sys.argv[2]) if sys.argv[2:] else None,
        host_namespace=os.readlink(f"/proc/{parent}/ns/net"),
    )
