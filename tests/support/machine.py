"""What each marker needs of the machine, and the reason to give when it is missing."""

import functools
import importlib.util
import platform
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import host
from tools.localcluster.binaries import find_binaries
from tools.localcluster.kubelets import why_no_kubelets
from tools.localcluster.sandbox import missing_privilege
from tools.promtool import find_promtool

# A skip whose reason starts with this stays a skip in CI.
NOT_ON_THIS_ARCHITECTURE = "not on this architecture: "


def _lacks_root():
    return None if host.has_capability(host.CAP_SYS_ADMIN) else "this test needs root on Linux"


def _lacks_bpf():
    if not host.has_capability(host.CAP_SYS_ADMIN):
        return "loading BPF programs needs root on Linux"
    if not (importlib.util.find_spec("bcc") or Path("/usr/lib/python3/dist-packages/bcc").is_dir()):
        return "BCC is not installed; run `make setup`"
    if not host.cgroup2_mount():
        return "cgroup v2 is not mounted"
    return None


def _lacks_cluster():
    if reason := missing_privilege():
        return reason
    try:
        find_binaries()
    except FleetprofError as error:
        # conda-forge builds the API server for x86-64 alone.
        prefix = "" if platform.machine() == "x86_64" else NOT_ON_THIS_ARCHITECTURE
        return f"{prefix}{error}"
    return None


def _lacks_kubelets():
    return reason_to_skip("bpf") or reason_to_skip("cluster") or why_no_kubelets()


def _lacks_kernels():
    if platform.machine() not in ("x86_64", "aarch64"):
        return f"{NOT_ON_THIS_ARCHITECTURE}no guest is defined for {platform.machine()}"
    for program in (f"qemu-system-{platform.machine()}", "busybox", "apt-get"):
        if not host.find_program(program):
            return f"{program} is not installed; `make test-kernels` sets it up on Debian"
    return None


def _lacks_promtool():
    try:
        find_promtool()
    except FleetprofError as error:
        return str(error)
    return None


_CHECKS = {
    "bpf": _lacks_bpf,
    "cluster": _lacks_cluster,
    "kernels": _lacks_kernels,
    "kubelets": _lacks_kubelets,
    "promtool": _lacks_promtool,
    "root": _lacks_root,
}
MARKERS = tuple(_CHECKS)


@functools.cache
def reason_to_skip(marker):
    return _CHECKS[marker]()
