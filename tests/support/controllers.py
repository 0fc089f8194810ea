"""A cgroup of the test's own under the cpu or memory controller, in whichever version has it."""

import contextlib
import os
import uuid
from pathlib import Path

import pytest

from fleetprof_agent.system.cgroups import CgroupTree
from tools import host
from tools.localcluster.cgroups import hierarchies


@contextlib.contextmanager
def cgroup_under(controller):
    if not host.has_capability(host.CAP_SYS_ADMIN):
        pytest.skip("making a cgroup needs root")
    for each in hierarchies():
        offered = each.controllers.split(",")
        if each.kind == "cgroup2":
            control = Path(each.mount, "cgroup.subtree_control")
            if os.environ.get("FLEETPROF_GUEST") == "1":  # Elsewhere the machine is not ours.
                control.write_text(f"+{controller}")
            offered = control.read_text().split()
        if controller in offered:
            break
    else:
        pytest.skip(f"the root cgroup does not hand down the {controller} controller")
    tree, path = CgroupTree(Path(each.mount)), f"/fleetprof-test-{uuid.uuid4().hex[:8]}"
    tree.folder(path).mkdir()
    try:
        yield tree.folder(path)
    finally:
        tree.dissolve(path)


def set_first(cgroup, values):
    """Of files that mean the same under v2 and v1."""
    name = next(name for name in values if (cgroup / name).exists())
    (cgroup / name).write_text(str(values[name]))
