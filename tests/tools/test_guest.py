"""The QEMU runner must never pass for a guest that failed, panicked or hung."""

import lzma

import pytest

from fleetprof.errors import FleetprofError
from tools import host
from tools.kernels.guest import run_in_guest
from tools.kernels.package import modules_in_load_order, stock_kernel

# A crash is asked of the kernel only after checking that it is the guest's.
PANIC = "grep -q '^host / 9p' /proc/mounts && echo c > /proc/sysrq-trigger"


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.timeout(900)
def test_output_and_exit_status_come_back_from_a_read_only_checkout(capsys):
    script = """
        echo "guest=$FLEETPROF_GUEST uid=$(id -u) cpus=$(nproc) cwd=$PWD"
        echo links: $(ls /sys/class/net) cgroup: $(stat -f -c %T /sys/fs/cgroup)
        test -w Makefile || echo checkout is read-only
        touch /tmp/file && echo tmp is writable
        exit 7
    """
    assert run_in_guest(stock_kernel(), ["sh", "-c", script], deadline_s=300) == 7
    output = capsys.readouterr().out
    assert f"guest=1 uid=0 cpus=2 cwd={host.CHECKOUT}\n" in output
    assert "links: lo cgroup: cgroup2fs\ncheckout is read-only\ntmp is writable\n" in output


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.timeout(900)
def test_a_panic_is_a_failure(capsys):
    with pytest.raises(FleetprofError, match="panicked"):
        run_in_guest(stock_kernel(), ["sh", "-c", PANIC], deadline_s=300)
    assert "Kernel panic - not syncing: sysrq triggered crash" in capsys.readouterr().out


@pytest.mark.kernels
@pytest.mark.timeout(900)
def test_a_guest_that_does_not_finish_is_stopped():
    with pytest.raises(FleetprofError, match="without finishing within 2 s"):
        run_in_guest(stock_kernel(), ["sleep", "3600"], deadline_s=2)


def test_modules_load_after_what_they_need_and_built_in_ones_are_left_out(tmp_path):
    (tmp_path / "fs.ko.xz").write_bytes(lzma.compress(b"\0depends=net-core,cache\0"))
    (tmp_path / "net_core.ko").write_bytes(b"\0depends=cache\0")
    (tmp_path / "cache.ko").write_bytes(b"\0depends=\0")
    (tmp_path / "unrelated.ko").write_bytes(b"")
    modules = modules_in_load_order(tmp_path, ("built_in", "fs"))
    assert list(modules) == ["cache", "net_core", "fs"]
    assert modules["fs"] == b"\0depends=net-core,cache\0"
