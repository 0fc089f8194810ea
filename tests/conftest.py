"""Marks each test by what it needs, and skips it where the machine lacks that.

The make targets select by these markers alone. With CI=true, a skip is a failure.
"""

import os

import pytest

from tests.support.machine import MARKERS, NOT_ON_THIS_ARCHITECTURE, reason_to_skip
from tools import bytecode
from tools.localcluster.cluster import Cluster

# These tests change sysctls and unplug CPUs: only the guest of `make test-kernels` may run them.
IN_GUEST = os.environ.get("FLEETPROF_GUEST") == "1"
collect_ignore = [] if IN_GUEST else ["kernels"]
# So that parallel runs end together.
LONGEST_FIRST = (
    "faults/",
    "languages/",
    "agent/unwind/",
    "agent/runtimes/",
    "operator/",
    "chart/",
    "e2e/",
)
pytest_plugins = ["tests.support.fixtures"]
# Or each agent that a test starts would compile the same programs again.
if not IN_GUEST:
    os.environ.update(bytecode.environment())


@pytest.fixture(scope="session")
def cluster():
    """A real etcd and kube-apiserver with the CRDs applied, shared by the whole run."""
    with Cluster.temporary() as running:
        yield running


def _add_implied_markers(item):
    for name in {"cluster", "root"}.intersection(item.fixturenames):
        item.add_marker(name)
    has = {marker.name for marker in item.iter_markers()}
    # `kernels` too, since only root can have apt fetch its lists.
    if has & {"bpf", "cluster", "kubelets", "kernels"}:
        item.add_marker("root")
    # So a new test that samples is safe from its neighbours until it says that it needn't be.
    if "bpf" in has and "shares" not in has:
        item.add_marker("alone")


def _turn(item):
    return next((n for n, start in enumerate(LONGEST_FIRST) if f"tests/{start}" in item.nodeid), 99)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config, items):
    guest_tests = config.rootpath / "tests" / "kernels"
    for item in items:
        # pytest disregards collect_ignore for a path that is named on the command line.
        if not IN_GUEST and item.path.is_relative_to(guest_tests):
            raise pytest.UsageError("tests/kernels changes the whole machine: make test-kernels")
        _add_implied_markers(item)
        # A file's tests share their costly fixtures, and so a process. These share a cluster.
        path = item.path.relative_to(config.rootpath)
        group = path.parent if path.parent.name == "kubelets" else path
        item.add_marker(pytest.mark.xdist_group(str(group)))
    # Only tests that survive -k and -m are checked, since a check may download.
    result = yield
    items.sort(key=_turn)
    for item in items:
        for marker in MARKERS:
            if item.get_closest_marker(marker) and (reason := reason_to_skip(marker)):
                item.add_marker(pytest.mark.skip(reason=reason))
                break
    return result


def _fail_if_skipped_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(NOT_ON_THIS_ARCHITECTURE):
            report.outcome = "failed"
            report.longrepr = f"with CI=true, no test may be skipped: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))
