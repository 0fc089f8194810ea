"""The agent's default capabilities are enough, and something breaks without each."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.capabilities import DEFAULTS, holding, record, start_a_stranger, without
from tests.support.workloads import Yard

pytestmark = [pytest.mark.bpf, pytest.mark.shares]
USER_FUNCTION, KERNEL_FUNCTION = "main", "vfs_read"

PARSER = """
import os, signal
from fleetprof_agent.preparation.confinement import confine

(told, tell), (released, release) = os.pipe(), os.pipe()
if not (child := os.fork()):
    os.close(release)
    confine()
    os.write(tell, b"uid=%d gid=%d" % (os.getuid(), os.getgid()))
    os.read(released, 1)
    os._exit(0)
os.close(tell)
print(os.read(told, 100).decode())
try:
    os.kill(child, signal.SIGKILL)
    print("killed")
except PermissionError:
    print("alive")
"""


@pytest.fixture(scope="module")
def stranger():
    with Yard() as yard:
        yield start_a_stranger(yard)


def test_they_name_another_users_deleted_binary_and_the_kernel(stranger, tmp_path):
    seen, printed = record(stranger, DEFAULTS, tmp_path)
    assert {USER_FUNCTION, KERNEL_FUNCTION} <= seen, printed


@pytest.mark.parametrize("capability", ["BPF", "PERFMON"])
def test_without_these_nothing_is_sampled(stranger, tmp_path, capability):
    seen, printed = record(stranger, without(capability), tmp_path)
    assert (seen, "The kernel refused" in printed) == (set(), True)


@pytest.mark.parametrize("capability", ["SYS_PTRACE", "CHECKPOINT_RESTORE", "DAC_READ_SEARCH"])
def test_without_these_that_binary_has_no_names(stranger, tmp_path, capability):
    seen, _ = record(stranger, without(capability), tmp_path)
    assert {USER_FUNCTION, KERNEL_FUNCTION} & seen == {KERNEL_FUNCTION}


def test_without_syslog_the_kernel_hides_its_addresses():
    def shown(capabilities):
        argv = [*holding(capabilities), "grep", "-m1", f" {KERNEL_FUNCTION}$", "/proc/kallsyms"]
        return int(subprocess.check_output(argv).split()[0], 16) != 0

    kptr_restrict, paranoid = (
        int(Path("/proc/sys/kernel", name).read_text())
        for name in ("kptr_restrict", "perf_event_paranoid")
    )
    open_to_all = kptr_restrict == 0 and paranoid <= 1
    assert (shown(DEFAULTS), shown(without("SYSLOG"))) == (True, open_to_all)


@pytest.mark.parametrize(
    ("capabilities", "outcome"),
    [
        (DEFAULTS, "uid=65534 gid=65534 killed"),
        (without("SETUID"), "uid=0 gid=65534 killed"),
        (without("SETGID"), "uid=65534 gid=0 killed"),
        (without("KILL"), "uid=65534 gid=65534 alive"),
    ],
)
def test_the_rest_make_the_parser_nobody_and_stop_it(capabilities, outcome):
    argv = [*holding(capabilities), sys.executable, "-c", PARSER]
    assert subprocess.check_output(argv, text=True).split() == outcome.split()
