"""The machine's cgroup hierarchies, v1 and v2, and a node's place in each."""

from dataclasses import dataclass
from pathlib import Path

from tools.localcluster.node_init import CGROUP_MOUNT

_KUBELET_CONTROLLERS = {"cpu", "memory", "pids"}


@dataclass(frozen=True)
class Hierarchy:
    mount: str
    kind: str
    controllers: str
    """The options that mount a v1 hierarchy again."""


def hierarchies() -> list[Hierarchy]:
    lines = [line.split(":")[1] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    found = {}
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, mount, kind, options, *_ = line.split()
        if kind in ("cgroup", "cgroup2") and CGROUP_MOUNT in (Path(mount), Path(mount).parent):
            own = (each for each in lines if set(each.split(",")) <= set(options.split(",")))
            found[mount] = Hierarchy(mount, kind, next(own, ""))
    return list(found.values())


def missing_cgroups() -> str | None:
    """Why a kubelet could not run on this machine's cgroups, if it couldn't."""
    found = hierarchies()
    if not any(each.kind == "cgroup2" for each in found):
        return f"cgroup v2 is not mounted at or in {CGROUP_MOUNT}"
    offered = {name for each in found for name in each.controllers.split(",")}
    # Turning a controller on at the root would change the whole machine.
    if (delegated := CGROUP_MOUNT / "cgroup.subtree_control").exists():
        offered = set(delegated.read_text().split())
    if lacking := sorted(_KUBELET_CONTROLLERS - offered):
        return f"the root cgroup does not hand down these controllers: {', '.join(lacking)}"
    return None


def inherit_cpuset(cgroup: Path) -> None:
    """A new v1 cpuset has no CPUs and no memory, so nothing could join it."""
    if (inherit := cgroup / "cgroup.clone_children").exists() and (cgroup / "cpuset.cpus").exists():
        for name in ("cpuset.cpus", "cpuset.mems"):
            (cgroup / name).write_text((cgroup.parent / name).read_text())
        inherit.write_text("1")


def hand_down_controllers(cgroup: Path) -> None:
    """Under v2, let the children of `cgroup`, which must hold no process, use its controllers."""
    if (offered := cgroup / "cgroup.controllers").exists():
        names = offered.read_text().split()
        (cgroup / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in names))


def weigh_as(cgroup: Path, processes: int) -> None:
    """On a busy machine a cgroup gets the CPU time of one process, however many it holds."""
    for name, default in (("cpu.shares", 1024), ("cpu.weight", 100)):
        if (cgroup / name).exists():
            (cgroup / name).write_text(str(default * processes))
