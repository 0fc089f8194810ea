"""Where kubelets and container runtimes put cgroups.

    cgroupfs  PREFIX/kubepods/[CLASS/]podUID/[crio-]ID
    systemd   PREFIX/P-kubepods.slice/[P-kubepods-CLASS.slice/]P-kubepods-[CLASS-]podUID.slice/
              cri-containerd-ID.scope, or crio- or docker-; with _ for each - in the UID

A name counts only in its exact place. What a container makes below its own cgroup is never read,
so it cannot pass for a pod, and neither can the pods of a cluster that runs inside one.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fleetprof_agent.targets.listings import Folder, Listings

_ROOT = re.compile(r"kubepods|(.+-)?kubepods\.slice")
_CLASS = re.compile(r"burstable|besteffort|(.+-)?kubepods-(burstable|besteffort)\.slice")
_POD = re.compile(
    r"pod(?P<plain>.+)|(.+-)?kubepods(-burstable|-besteffort)?-pod(?P<unit>.+)\.slice"
)
_CONTAINER = re.compile(r"(?!crio-conmon-)(?:[a-z-]+-)?([0-9a-f]{32,64})(?:\.scope)?")
_MAX_DEPTH = 6
_MAX_FOLDERS_SEARCHED = 1024


class PodCgroup(NamedTuple):
    uid: str
    path: str
    id: int
    containers: Mapping[str, int]
    """Cgroup ids by the runtime's ID. The sandbox is one of them; CRI-O's monitors are not."""
    others: tuple[int, ...]
    """What else the runtime keeps in it."""


class PodsRoot(NamedTuple):
    folder: Folder
    parents: tuple[int, ...]
    """The cgroups whose children are pods: the root, and one for each lower class of service."""
    pods: tuple[PodCgroup, ...]


def roots_by_depth(listings: Listings, top: Folder) -> Iterator[list[PodsRoot]]:
    """What looks like a kubelet's root, nearest first. Reads no deeper than it is asked to."""
    level, searched = [top], 0
    for _ in range(_MAX_DEPTH + 1):
        yield [_read_root(listings, each) for each in level if _ROOT.fullmatch(each.name)]
        others = [each for each in level if not _ROOT.fullmatch(each.name)]
        others = others[: _MAX_FOLDERS_SEARCHED - searched]
        searched += len(others)
        level = [child for each in others for child in listings.children(each).values()]


def _read_root(listings: Listings, root: Folder) -> PodsRoot:
    classes = [each for name, each in listings.children(root).items() if _CLASS.fullmatch(name)]
    pods = []
    for parent in (root, *classes):
        for name, folder in listings.children(parent).items():
            if named := _POD.fullmatch(name):
                uid = named["plain"] or named["unit"].replace("_", "-")
                pods.append(_read_pod(uid, folder, listings.children(folder)))
    return PodsRoot(root, tuple(each.id for each in (root, *classes)), tuple(pods))


def _read_pod(uid: str, pod: Folder, children: Mapping[str, Folder]) -> PodCgroup:
    containers, others = {}, []
    for name, folder in children.items():
        if named := _CONTAINER.fullmatch(name):
            containers[named[1]] = folder.id
        else:
            others.append(folder.id)
    return PodCgroup(uid, pod.path, pod.id, containers, tuple(others))
