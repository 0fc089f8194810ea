"""With just the chart's capabilities, on a node as Debian ships it, and on a hardened one."""

import json
import subprocess
import sys

import pytest

from fleetprof.profiles.pprof import read_profile
from tests.support.capabilities import (
    DEFAULTS,
    PARANOIA,
    Agent,
    held_by,
    holding,
    mainline_paranoia,
    record,
    start_a_stranger,
    without,
)
from tests.support.cli import after, fleetprof
from tests.support.engine import counts_of, names, spec
from tests.support.settings import changed
from tests.support.waiting import wait_for
from tests.support.workloads import built

pytestmark = pytest.mark.bpf
JIT_HARDEN, KPTR_RESTRICT = "/proc/sys/net/core/bpf_jit_harden", "/proc/sys/kernel/kptr_restrict"
NESTED = ("unshare", "--pid", "--fork", "--mount-proc")
DROP = """
import sys
from fleetprof_agent.control.capabilities import drop_unneeded

kept = drop_unneeded()
print(kept, flush=True)
for _ in sys.stdin:
    print(kept.need_of_restart(), flush=True)
"""


def dropping():
    argv = [*holding(DEFAULTS), sys.executable, "-c", DROP]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def need_of_restart(process):
    print(file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def test_sys_admin_is_kept_only_where_the_kernel_asks_for_it():
    assert PARANOIA.read_text() == "3\n"
    with dropping() as agent:
        assert "Without SYS_ADMIN, sampling fails" in agent.stdout.readline()
        assert need_of_restart(agent) == "None"
    with mainline_paranoia(), dropping() as agent:
        assert "SYS_ADMIN" not in agent.stdout.readline()
        assert need_of_restart(agent) == "None"
        with changed(PARANOIA, 3):
            assert "now asks for SYS_ADMIN" in need_of_restart(agent)


@pytest.mark.slow
def test_the_agent_samples_with_the_charts_capabilities_and_timers_opened_later(
    workloads, tmp_path
):
    stranger = start_a_stranger(workloads)
    both = {"profiles": ["OnCPU", "OffCPU"]}
    with Agent(DEFAULTS, stranger, tmp_path) as agent:
        agent.operator.assign(first=spec(53, all=True))
        wait_for(lambda: agent.recorded("first"), 120, "samples")
        agent.operator.assign(later=spec(97, collection={"mode": "Stream"}, more=both, all=True))
        wait_for(lambda: agent.recorded("later"), 120, "samples at another rate")
        assert "Without SYS_ADMIN" in agent.logged("outcome")
        assert set(map(held_by, agent.statuses()[0])) == {frozenset(DEFAULTS)}


@pytest.mark.slow
def test_without_sys_admin_nothing_is_sampled_and_with_it_all_is_named(workloads, tmp_path):
    stranger = start_a_stranger(workloads)
    assert "The kernel refused" in record(stranger, without(), tmp_path)[1]
    assert {"main", "vfs_read"} <= record(stranger, DEFAULTS, tmp_path)[0]


@pytest.mark.slow
def test_doctor_passes_a_hardened_node_and_says_what_it_lacks():
    with changed(JIT_HARDEN, 2), changed(KPTR_RESTRICT, 2):
        result = fleetprof("doctor", "--json", under=holding(DEFAULTS))
    found = {each["check"]: each for each in json.loads(result.stdout)["checks"]}
    assert {found[name]["result"] for name in ("BPF", "BTF", "sampling", "off-CPU")} == {"ok"}
    assert "SYS_ADMIN" in found["capabilities"]["detail"]
    assert "kptr_restrict" in found["kernel names"]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("under", [(), NESTED], ids=["host", "nested"])
def test_every_program_samples_with_its_constants_blinded(under):
    argv = [*under, *holding(DEFAULTS), sys.executable, "-m", "tests.support.every_program"]
    with changed(JIT_HARDEN, 2), changed(KPTR_RESTRICT, 2):
        subprocess.run(argv, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("under", [(), NESTED[1:]], ids=["host", "nested"])
def test_so_do_the_reduced_ones(under, tmp_path):
    without_btf = after("mount -t tmpfs none /sys/kernel/btf", *under)
    flags = ("--hz=97", "--max-node-tax=100%", "--out", tmp_path)
    with changed(JIT_HARDEN, 2):
        fleetprof("record", *flags, "--", built("shapes"), "deep", 20, 2, under=without_btf)
    status = json.loads((tmp_path / "profile.status.json").read_text())
    assert "without BTF" in status["conditions"][0]["message"]
    counts = counts_of(read_profile(tmp_path / "profile.oncpu.pb.gz"))
    assert any(names(stack)[:22] == ["leaf", *["descend"] * 20, "main"] for stack in counts)
