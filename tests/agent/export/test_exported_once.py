"""The real engine and kernel: however policies overlap, a backend gets each process's time once."""

import contextlib
import itertools
import os
import signal
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from fleetprof_agent.export.exporter import ExportOptions
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.targets.pods.selection import Scope
from tests.support import not_emulated
from tests.support.engine import LiveEngine, by_pid, counts_of, spec
from tests.support.exporting import settings
from tests.support.not_emulated import TICK_RATE
from tests.support.pod_node import PodNode
from tests.support.receivers import BUSY, receiver
from tests.support.sleepers import hang, hung_program, off_cpu_spec
from tests.support.workloads import built

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


@contextlib.contextmanager
def exporting(workloads, options=None, **more):
    """The engine keeps the intervals for itself, so the store stays empty."""
    with receiver("otlp-http") as far, tempfile.TemporaryDirectory() as state:
        chosen = settings(far.destination(timeout="2m"), flushTimeout="2m", **more)
        store = ProfileStore(Path(state, "profiles"), "worker-1", 1 << 30)
        export = ExportOptions(chosen, "worker-1", store, Path(state, "export"))
        with LiveEngine(workloads.root, export=export, **(options or {})) as engine:
            yield engine, far


def exported(far, process, type="samples"):
    """The seconds of a process, by the policy that they came from."""
    seconds = Counter()
    for profile in (each for each in list(far.profiles) if each.type == type):
        for _, labels, value, _ in profile.samples:
            if labels.get("process.executable.name") == process:
                seconds[profile.labels["fleetprof.policy"]] += value * (profile.period or 1) / 1e9
    return seconds


@TICK_RATE
@not_emulated.TICK_RATE
def test_cpu_time_arrives_once_while_policies_come_and_go(workloads):
    work = workloads.hold("app", built("shapes"), "deep", 5)
    with exporting(workloads) as (engine, far):
        engine.apply(slow=spec(hz=499, all=True, collection={"interval": "5m"}))
        work.go()
        for name, target in (
            ("by-path", {"cgroups": [workloads.path("app")]}),
            ("by-pid", {"pids": [work.pid]}),
        ):
            engine.apply(**{name: spec(hz=997, collection={"mode": "Stream"}, **target)})
            engine.wait_for_samples(name, 500)
            engine.apply(**{name: None})
        engine.apply(watcher=spec(hz=1999, all=True, more={"export": False}))
        engine.wait_for_samples("watcher", 1000)
        os.kill(work.pid, signal.SIGTERM)
        cpu_s = work.finish()
        assert engine.report("watcher").export.reason == "OptedOut"

    seconds = exported(far, "shapes")
    assert seconds.keys() == {"slow", "by-path", "by-pid"}
    assert seconds.total() == cpu_s.seconds(rel=0.15)
    # On the node, the policy that gave way has everything, and it says how much it gave.
    own = engine.profiles["slow"].ledger.recorded
    assert own == cpu_s.ticks(499, rel=0.15)
    sent = [each for each in far.profiles if each.labels["fleetprof.policy"] == "slow"]
    ceded = {each.start_ns: each.attributes["fleetprof.ceded"] for each in sent}
    assert sum(each.total for each in sent) + sum(ceded.values()) == own


def test_processes_too_brief_for_the_first_policy_are_not_exported_by_the_second(workloads):
    loop = f"while :; do {built('shapes')} deep 3 0.002; done"
    with exporting(workloads) as (engine, far):
        first = spec(hz=7, cgroups=[workloads.cgroup("jobs")], more={"priority": 1})
        engine.apply(first=first, second=spec(hz=997, all=True))
        workloads.hold("jobs/make", "sh", "-c", loop).go()
        outsider = workloads.start("other", "bursts")
        engine.wait(
            lambda: len(pids := by_pid(engine.counts("second"))) > 50 and pids[outsider.pid]
        )

    missed = by_pid(engine.counts("second")).keys() - by_pid(engine.counts("first")).keys()
    assert len(missed - {outsider.pid}) > 5
    sent = [each for each in far.profiles if each.labels["fleetprof.policy"] == "second"]
    of_outsider = by_pid(engine.counts("second"))[outsider.pid]
    assert sum(each.total for each in sent) == of_outsider


def test_each_kind_has_its_own_exporter_and_a_long_sleep_passes_to_the_next(workloads):
    sleeper = workloads.hold("app", "sleep", "600")
    with exporting(workloads) as (engine, far):
        engine.apply(
            ticks=spec(all=True, more={"priority": 9}),
            fine=spec(all=True, more={"profiles": ["OffCPU"]}),
            coarse=spec(all=True, more={"profiles": ["OffCPU"], "offCPU": {"minBlock": "5ms"}}),
        )
        sleeper.go()
        engine.wait(lambda: exported(far, "sleep", "off_cpu")["fine"] > 1)
        engine.apply(fine=None)
        engine.wait(lambda: exported(far, "sleep", "off_cpu")["coarse"] > 0.5)

    def kept_s(name):
        counts = itertools.chain(*(each.counts.items() for each in engine.blocks[name].intervals))
        # Until `go` it was a shell, which was found waiting.
        own = (sleeper.pid, "sleep")
        return sum(ns for stack, ns in counts if (stack.pid, stack.process) == own) / 1e9

    seconds = exported(far, "sleep", "off_cpu")
    assert seconds["fine"] == pytest.approx(kept_s("fine"))
    # The one that was there throughout knows the whole, but for blocks too short for it.
    assert seconds.total() == pytest.approx(kept_s("coarse"), abs=0.2)


def test_a_wait_that_a_later_policy_finds_too_is_exported_once(workloads):
    hang(workloads, "app", 3, hung_program(), "deadlock")
    with exporting(workloads) as (engine, far):
        for name, priority in (("first", 0), ("later", 1)):
            engine.apply(**{name: off_cpu_spec(all=True, more={"priority": priority})})
            engine.wait(lambda name=name: exported(far, "stuck", "off_cpu")[name])

    whole_s = counts_of(engine.blocks["first"]).total() / 1e9
    assert exported(far, "stuck", "off_cpu").total() == pytest.approx(whole_s)


def test_a_policy_is_not_said_to_be_exporting_before_a_profile_of_it_was_taken(workloads):
    workloads.start("app", "bursts")
    with exporting(workloads) as (engine, far):
        far.fault = BUSY
        engine.apply(web=spec(all=True), idle=spec(cgroups=[workloads.cgroup("empty")]))
        engine.wait(lambda: any(cpu.recorded for cpu in engine.report("web").measurement.cpus))
        assert engine.report("web").export.reason in ("NotYetAccepted", "Retrying")
        assert engine.report("idle").export.reason == "Exporting"
        far.fault = None
        engine.wait(lambda: engine.report("web").export.reason == "Exporting")


@pytest.mark.parametrize("tenants", [False, True])
def test_a_tenant_exports_only_if_allowed_and_only_what_nobody_else_does(
    cluster, workloads, tmp_path, tenants
):
    with PodNode(cluster, tmp_path) as node:
        processes = {}
        for name in ("both", "own"):
            pod = node.create(
                "shop", name, labels={"app.kubernetes.io/name": f"{name}-app", "team": name}
            )
            processes[name] = workloads.start(pod.cgroup_of("main"), "bursts")
            node.report_running(pod)
        options = {"pod_feed": node.feed()}
        with exporting(workloads, options, tenants=tenants, podLabels=["team"]) as (engine, far):
            engine.scopes = {"mine": Scope("shop")}
            both = {"selector": {"matchLabels": {"team": "both"}}}
            engine.apply(
                fleet=spec(hz=499, pods=both, more={"priority": -1000}),
                mine=spec(hz=997, pods={"all": True}),
            )
            engine.wait(
                lambda: len(by_pid(engine.counts("shop/mine"))) == 2 and engine.counts("fleet")
            )
            wanted = "Exporting" if tenants else "TenantsNotExported"
            engine.wait(lambda: engine.report("mine").export.reason == wanted, wanted)

    keys = ("fleetprof.policy", "service.name", "k8s.pod.label.team")
    sent = {tuple(each.labels[key] for key in keys) for each in far.profiles if each.samples}
    assert sent == {("fleet", "both-app", "both"), *[("shop/mine", "own-app", "own")] * tenants}
    if tenants:
        labels = next(each.labels for each in far.profiles if "own-app" in each.labels.values())
        assert (labels["k8s.pod.uid"], labels["container.id"]) == (pod.uid, pod.ids["main"])
