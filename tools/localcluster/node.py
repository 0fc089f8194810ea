"""A node as kind makes one, without Docker: containerd, a kubelet and kube-proxy, in namespaces
of their own on the machine's kernel. node_init.py is the part that runs inside.
"""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

from fleetprof.errors import FleetprofError
from tools import host
from tools.images.layout import Image, write_archive
from tools.localcluster import cgroups, node_init, node_settings
from tools.localcluster.node_programs import NodePrograms
from tools.localcluster.node_settings import GATEWAY
from tools.localcluster.pki import Authority
from tools.localcluster.sandbox import Sandbox

BRIDGE = "nodes"

_PROGRAMS = ("containerd", "containerd-shim-runc-v2", "ctr", "kubelet", "kube-proxy")


@dataclass(frozen=True)
class Node:
    sandbox: Sandbox
    number: int

    @property
    def name(self) -> str:
        return f"node-{self.number}"

    @property
    def address(self) -> str:
        return f"10.200.0.{10 + self.number}"

    @property
    def pod_range(self) -> str:
        return f"10.244.{self.number}.0/24"

    @property
    def folder(self) -> Path:
        """Holds the node's /var/lib as lib/, its /var/log as log/, and its static pods."""
        return self.sandbox.folder / self.name

    def start(self, authority: Authority, programs: NodePrograms, cgroup: str) -> None:
        """Start the node in `cgroup`, a path that its parent has in every hierarchy."""
        for name in ("lib", "log", "manifests", "cni"):
            (self.folder / name).mkdir(parents=True)
        services = node_settings.write(
            self.folder, self.address, self.pod_range, authority, programs.cni_folder
        )
        hierarchies = cgroups.hierarchies()
        own = ["init.scope", "kubelet", *(f"system.slice/{name}.service" for name in services)]
        for hierarchy in hierarchies:
            for path in own:
                Path(hierarchy.mount, cgroup, path).mkdir(parents=True)
        plan = {
            "name": self.name,
            "cgroup": cgroup,
            "hierarchies": [dataclasses.asdict(each) for each in hierarchies],
            "programs": {name: str(programs.paths[name]) for name in _PROGRAMS},
            "search_path": f"{os.environ['PATH']}:/usr/sbin:/sbin",
            "services": services,
        }
        (self.folder / "plan.json").write_text(json.dumps(plan, indent=2))
        init = [sys.executable, "-m", node_init.__name__, str(self.folder)]
        self.sandbox.start(self.name, ["unshare", "--pid", "--kill-child", "--", *init])
        pid_file = self.folder / "pid"
        self.sandbox.wait_until(self.name, lambda: pid_file.exists() and pid_file.read_text() != "")
        for hierarchy in hierarchies:
            cgroups.hand_down_controllers(Path(hierarchy.mount, cgroup))
        self._connect()
        (self.folder / "connected").touch()

    def command(self, argv: Sequence[str | Path]) -> list[str]:
        """`argv`, wrapped to run on the node. It stays in the caller's cgroup."""
        return ["nsenter", f"--target={self._init_pid()}", "--all", "--", *map(str, argv)]

    def load(self, image: Image) -> None:
        if image.name in host.run(self._ctr("images", "list", "--quiet")).stdout.split():
            return
        known = host.run(self._ctr("content", "list", "--quiet")).stdout.split()
        argv = self._ctr("images", "import", "-")
        with subprocess.Popen(argv, stdin=PIPE, stdout=DEVNULL, stderr=PIPE, bufsize=0) as ctr:
            assert ctr.stdin
            # It may stop reading before the archive's padding. If it failed, it says why below.
            with contextlib.suppress(BrokenPipeError):
                write_archive(image, ctr.stdin, known)
            problem = ctr.communicate()[1].decode(errors="replace").strip()
        if ctr.returncode:
            raise FleetprofError(f"{self.name} could not load {image.name}: {problem}")

    def runtime_answers(self) -> bool:
        return not host.run(self._ctr("--connect-timeout=1s", "version"), check=False).returncode

    def _ctr(self, *args: str) -> list[str]:
        return self.command([node_init.PROGRAMS / "ctr", "--namespace=k8s.io", *args])

    def _init_pid(self) -> int:
        # The record is stale once the node has died, and the PID may be another process's.
        if not self.sandbox.process(self.name):
            raise FleetprofError(f"{self.name} is not running; see {self.sandbox.log(self.name)}")
        return int((self.folder / "pid").read_text())

    def _connect(self) -> None:
        outside = [
            f"link add {self.name} type veth peer name eth0 netns {self._init_pid()}",
            f"link set {self.name} master {BRIDGE} up",
            f"route add {self.pod_range} via {self.address}",
        ]
        inside = [
            "link set lo up",
            f"address add {self.address}/24 dev eth0",
            "link set eth0 up",
            f"route add default via {GATEWAY}",
        ]
        ip = [host.find_program("ip") or "ip", "-batch", "-"]
        host.run(self.sandbox.command(ip), input="\n".join([*outside, ""]))
        host.run(self.command(ip), input="\n".join([*inside, ""]))
