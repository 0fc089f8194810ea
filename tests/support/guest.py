"""The pytest plugin of `make test-kernels`: which tests the guest runs, in what order, and how.

It is loaded twice. On the host it only collects, says what is left out, and lists the files that
remain, so that the guest imports no others.
"""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tools import waiting

_PATIENCE = 5
"""How many times longer a test may wait for a condition."""
_UNWINDING_HZ, _UNWINDING_AT_ONCE = 199, 2
_NEEDS_A_CLUSTER = ("cluster", "kubelets")
_FIRST = "tests/kernels/test_verifier.py"
_KERNEL_TABLE = pytest.StashKey[subprocess.Popen]()
_left_out = Counter()


def pytest_addoption(parser):
    parser.addoption("--list-files-to", type=Path)


def pytest_configure(config):
    """The kernel's table takes as long as the imports, and there is a second CPU for it."""
    if not config.option.collectonly:
        argv = [sys.executable, "-m", "tests.support.prebuild", "kernel"]
        config.stash[_KERNEL_TABLE] = subprocess.Popen(argv)
        config.add_cleanup(config.stash[_KERNEL_TABLE].wait)


def _why_left_out(item):
    if "cluster" in item.fixturenames or any(map(item.get_closest_marker, _NEEDS_A_CLUSTER)):
        return "needs a cluster"
    marker = item.get_closest_marker("not_emulated")
    return marker and marker.args[0]


def _turn(item):
    return bool(item.get_closest_marker("irreversible")), not item.nodeid.startswith(_FIRST)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    bpf = [item for item in items if item.get_closest_marker("bpf")]
    _left_out.update(filter(None, map(_why_left_out, bpf)))
    kept = [item for item in bpf if not _why_left_out(item)]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
    for item in items:
        if limit := item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(_PATIENCE * limit.args[0]), append=False)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    session.items.sort(key=_turn)
    if listing := session.config.option.list_files_to:
        files = dict.fromkeys(item.nodeid.partition("::")[0] for item in session.items)
        reasons = [f"{count:5} {reason}" for reason, count in _left_out.most_common()]
        summary = f"{len(session.items)} BPF tests to run, and {_left_out.total()} left out"
        listing.write_text("\n".join([" ".join(files), summary, *reasons]))


def pytest_runtest_logreport(report):
    """A whole run is too long to wait for its summary."""
    if report.failed:
        print(f"\n{report.nodeid}:", report.longreprtext, sep="\n", flush=True)


@pytest.fixture(scope="session", autouse=True)
def emulated():
    from tests.support import unwinding
    from tests.support.emulation import accommodate, keep_the_scheduler_unpatched

    accommodate()
    unwinding.most_hz, unwinding.most_at_once = _UNWINDING_HZ, _UNWINDING_AT_ONCE
    waiting.patience = _PATIENCE
    with keep_the_scheduler_unpatched() as holder:
        yield
        holder.kill()


@pytest.fixture(autouse=True)
def kernel_table(request):
    if not request.node.nodeid.startswith(_FIRST):
        assert request.config.stash[_KERNEL_TABLE].wait() == 0
