"""The QEMU runner must never pass for a guest that failed, panicked or hung."""

import lzma
import sys

import pytest

from fleetprof.errors import FleetprofError
from tools import host
from tools.kernels.guest import run_in_guest
from tools.kernels.package import modules_in_load_order, series_in, stock_kernel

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


def test_each_series_is_offered_once_with_the_default_first():
    records = """Package: linux-image-6.12-amd64
Depends: linux-image-6.12.9+deb12-amd64 (= 6.12.9-1~deb12u1)

Package: linux-image-amd64
Provides: linux-image-generic
Depends: linux-image-6.1.0-9-amd64 (= 6.1.27-1)
"""
    assert list(series_in(records).items()) == [
        ("6.1", "linux-image-6.1.0-9-amd64=6.1.27-1"),
        ("6.12", "linux-image-6.12.9+deb12-amd64=6.12.9-1~deb12u1"),
    ]
    trixie = "Package: linux-image-amd64\nDepends: linux-image-6.12.38+deb13-amd64 (= 6.12.38-1)\n"
    assert list(series_in(trixie)) == ["6.12"]


def test_the_guest_gets_the_bpf_tests_in_order_and_the_rest_are_counted_by_reason(tmp_path):
    (tmp_path / "test_it.py").write_text("""from pytest import mark
@mark.bpf
@mark.irreversible
def test_last(): pass
@mark.bpf
def test_first(): pass
def test_not_bpf(): pass
@mark.bpf
@mark.not_emulated("needs a real tick")
def test_cost(): pass
@mark.bpf
def test_api(cluster): pass
""")
    collect = ["-q", "--collect-only", "-c", "pyproject.toml", f"--rootdir={tmp_path}", tmp_path]
    plugin = ["-p", "tests.support.guest", f"--list-files-to={tmp_path / 'list'}"]
    said = host.run([sys.executable, "-m", "pytest", *plugin, *collect], cwd=host.CHECKOUT).stdout
    assert said.split()[:2] == ["test_it.py::test_first", "test_it.py::test_last"]
    assert (tmp_path / "list").read_text().splitlines() == [
        "test_it.py",
        "2 BPF tests to run, and 2 left out",
        "    1 needs a real tick",
        "    1 needs a cluster",
    ]
