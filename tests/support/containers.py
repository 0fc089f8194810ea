"""A command in a container: its own root, mounts and PIDs, and a user who is not root."""

import os
import shutil
import tempfile
from pathlib import Path

from tools import host

APP = Path("/app")
_USER = 4321
# It joins the cgroup last, so that none of this is sampled.
_SCRIPT = """
folder=$1 cache=$2 stripped=$3 original=$4
exec 3>"$5" >"$folder/output" 2>&1
shift 5
mount -t tmpfs -o mode=755 none /mnt
cd /mnt
mkdir -m 1777 tmp
mkdir -p app proc old ".$cache"
for each in usr etc dev opt bin sbin lib lib64; do
    if [ -L /$each ]; then cp -P /$each .
    elif [ -d /$each ]; then mkdir $each && mount --rbind /$each $each
    fi
done
mount --bind -o ro "$cache" ".$cache"
mount --bind "$folder" app
[ -z "$stripped" ] || mount --bind "$stripped" ".$original"
mount -t proc proc proc
pivot_root . old
umount --lazy /old
cd /app
echo 0 >&3
exec "$@" 3>&-
"""
_NAMESPACES = ("unshare", "--mount", "--propagation=private", "--pid", "--kill-child")
_AS_USER = ("setpriv", f"--reuid={_USER}", f"--regid={_USER}", "--clear-groups", "--pdeathsig=keep")
_ENVIRONMENT = ("env", "-i", "PATH=/usr/bin:/bin", "HOME=/tmp", "LANG=C.UTF-8")


class Container:
    """`folder` is its `/app`, and goes when the test does."""

    def __init__(self, workloads, name, exits):
        self._workloads, self._name = workloads, name
        self._workload = None
        self.cgroup = workloads.cgroup(name)
        self._files = workloads.tree.folder(self.cgroup)
        self.folder = Path(tempfile.mkdtemp(prefix="fleetprof-app-"))
        exits.callback(shutil.rmtree, self.folder)
        exits.callback(self.kill)
        (self.folder / "output").touch()
        os.chown(self.folder, _USER, _USER)

    def start(self, argv, stripped=None):
        """The file `stripped` has no symbol table in there."""
        copy = self.folder / "stripped" if stripped else ""
        if stripped:
            host.run(["strip", "-o", copy, stripped])
        settings = (self.folder, host.cache_folder(), copy, stripped or "")
        script = ("sh", "-ec", _SCRIPT, "sh", *settings, self._files / "cgroup.procs")
        # The agent's worker should not wait behind it.
        command = ("nice", "-n", "4", *_NAMESPACES, *script, *_AS_USER, *_ENVIRONMENT, *argv)
        self._workload = self._workloads.hold(f"{self._name}-starter", *command).go()

    @property
    def pids(self):
        return [int(pid) for pid in (self._files / "cgroup.procs").read_text().split()]

    @property
    def output(self):
        """Fails if it has ended, so that a wait does not go on."""
        printed = (self.folder / "output").read_text()
        assert not self.has_ended, f"{self._name} ended: {printed}"
        return printed

    @property
    def has_ended(self):
        return os.waitid(os.P_PID, self._workload.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    @property
    def used_s(self):
        return int((self._files / "cpu.stat").read_text().split()[1]) / 1e6

    def kill(self):
        if self._workload:
            self._workload.kill()
        (self._files / "cgroup.kill").write_text("1")
