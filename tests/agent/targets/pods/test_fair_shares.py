"""Tenants beside each other, on the real kernel, with the node's default pace and budgets."""

import os
import shutil
import subprocess

import pytest

from fleetprof.profiles.model import FrameKind
from fleetprof.verdict.quality import shares_of
from fleetprof_agent.targets.pods.selection import Scope
from tests.support import not_emulated
from tests.support.engine import LiveEngine, by_leaf, spec
from tests.support.workloads import built

pytestmark = [pytest.mark.bpf, pytest.mark.shares]

PODS = {"pods": {"all": True}}


def run_in(node, workloads, namespace, *commands):
    pod = node.create(namespace, "app")
    for command in commands:
        workloads.hold(pod.cgroup_of("main"), *command).go()
    node.report_running(pod)


@pytest.fixture(params=[6, pytest.param(60, marks=pytest.mark.slow)])
def large_programs(tmp_path, request):
    """Files of 100,000 functions each, which take a second or two each to read."""
    function = ".type f{0},@function\nf{0}: .cfi_startproc\nret\n.cfi_endproc\n.size f{0},1\n"
    text = "".join(map(function.format, range(100_000)))
    (tmp_path / "many.s").write_text(f'{text}.section .note.GNU-stack,""\n')
    subprocess.run(["gcc", "-c", "many.s"], cwd=tmp_path, check=True)
    program = built("shapes", "-fomit-frame-pointer", str(tmp_path / "many.o"))
    copies = [shutil.copy(program, tmp_path / f"large{number}") for number in range(request.param)]
    yield copies
    for each in copies:
        each.unlink()


@not_emulated.TOO_LONG
def test_a_neighbours_large_binaries_leave_a_small_program_and_the_kernel_named(
    node, workloads, large_programs
):
    run_in(node, workloads, "hog", *((each, "bursts") for each in large_programs))
    defaults = {"max_node_tax": 0.05, "preparation_pace": None}
    with LiveEngine(workloads.root, pod_feed=node.feed(), **defaults) as engine:
        engine.scopes = {"hog": Scope("hog"), "victim": Scope("victim")}
        engine.apply(hog=spec(hz=49, **PODS))
        engine.wait(lambda: engine.sampler.scheduler.worker_cpu_ns > 1.5e9, "the hog's turn")
        small = built("shapes", "-fomit-frame-pointer")
        own_root = ("unshare", "--mount")  # As a container has.
        run_in(
            node, workloads, "victim", (*own_root, small, "deep", 3), (*own_root, small, "kernel")
        )
        engine.apply(victim=spec(hz=97, **PODS), all=spec(hz=49, pods={"namespaces": ["victim"]}))
        spent_ns = engine.sampler.scheduler.worker_cpu_ns

        def is_served():
            measurement = engine.report("victim").measurement
            shares, leaves = shares_of(measurement), by_leaf(engine.counts("victim/victim"))
            kernel = {
                frame.is_named
                for stack in engine.counts("all")
                for frame in stack.frames
                if frame.kind is FrameKind.KERNEL
            }
            return shares and shares.complete > 0.95 and leaves["leaf"] and True in kernel

        engine.wait(is_served, "the victim's names")
        assert engine.sampler.scheduler.worker_cpu_ns - spent_ns < 10e9, "all sixty take a minute"
        assert {"hog", "victim"} <= engine.sampler.scheduler._queue._used_s.keys()
        reports = engine.stop(symbol_wait_s=0)
    culprits = reports["hog"].measurement.quality.culprits
    waiting = {"SymbolsDelayed", "SymbolsOverBudget", "SymbolsNotReady", "TableNotReady"}
    assert {each.reason for each in culprits if "large" in each.binary} & waiting
    assert not [each for each in culprits if "large" in each.binary and "Ship" in each.message]
    assert "large" not in f"{reports['victim']} {reports['all']}"


def test_a_file_that_two_namespaces_share_is_told_to_each_by_its_own_path(
    node, workloads, tmp_path
):
    damaged = shutil.copy(built("shapes"), tmp_path / "bank-ledger")
    os.truncate(damaged, damaged.stat().st_size - 100)  # Into its section headers.
    os.link(damaged, tmp_path / "shop-cart")
    run_in(node, workloads, "bank", (damaged, "bursts"))
    with LiveEngine(workloads.root, pod_feed=node.feed()) as engine:
        engine.scopes = {"shop": Scope("shop")}
        engine.apply(bank=spec(kernel=False, pods={"namespaces": ["bank"]}))
        engine.wait_for_samples("bank", 20)
        run_in(node, workloads, "shop", (tmp_path / "shop-cart", "bursts"))
        engine.apply(shop=spec(**PODS), cluster=spec(kernel=False, pods={"namespaces": ["shop"]}))
        for policy in ("shop/shop", "cluster"):
            engine.wait_for_samples(policy, 100)
        reports = engine.stop()
    for policy in ("shop", "cluster"):
        assert "bank" not in str(reports[policy])
        blamed = {
            (each.binary, each.reason) for each in reports[policy].measurement.quality.culprits
        }
        assert (str(tmp_path / "shop-cart"), "SymbolsUnreadable") in blamed
        assert (str(tmp_path / "shop-cart"), "NoSymbols") not in blamed


def test_a_seventh_namespace_gets_a_place_on_a_full_node_and_displaces_one(node, workloads):
    namespaces = [f"team{number}" for number in range(7)]
    for namespace in namespaces:
        run_in(node, workloads, namespace, (built("shapes"), "bursts"))
    with LiveEngine(workloads.root, pod_feed=node.feed()) as engine:
        engine.scopes = {f"{each}-{n}": Scope(each) for each in namespaces for n in range(6)}
        policy = spec(hz=97, **PODS)
        engine.apply(
            one=policy, two=policy, **{f"{t}-{n}": policy for t in namespaces[:6] for n in range(5)}
        )

        def states():
            return {each.uid: each.state for each in engine.snapshot.report.policies}

        engine.wait(lambda: set(states().values()) == {"Profiling"})
        engine.apply(**{"team0-5": policy | {"suspend": True}, "team6-0": policy})
        engine.wait_for_samples("team6/team6-0", 3)
        idle = {uid: state for uid, state in states().items() if state != "Profiling"}
        assert idle == {"team0-5": "Suspended", "team5-4": "Failed"}
        assert "taken by 4 of its policies" in engine.notices("team5-4")["NodeFull"]
