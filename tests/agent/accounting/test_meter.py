import gc
import threading
import time

import pytest

from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.accounting.account import Account, measurement
from fleetprof_agent.collectors.usage import Usage
from fleetprof_agent.system.meter import Meter


def burn(seconds):
    until_s = time.thread_time() + seconds
    while time.thread_time() < until_s:
        pass


def test_cpu_time_is_split_among_policies_overhead_and_preparation():
    meter = Meter(lambda: (0, 0))
    meter.track_only(["a", "b"])
    before = {uid: meter.read(uid) for uid in ("a", "b", None)}
    with meter.working_for(["a"]):
        burn(0.1)
    with meter.preparing():
        burn(0.2)
    meter.add_child_preparation(10**9)
    burn(0.05)

    spent = {uid: [ns / 1e9 for ns in meter.read(uid).since(was)] for uid, was in before.items()}
    assert spent["a"] == pytest.approx([0.1, 0, 0], abs=0.02)
    assert spent[None] == pytest.approx([0.1, 0.05, 1.2], abs=0.02)
    assert spent["b"] == [0, 0, 0]


def test_preparation_that_is_under_way_in_another_thread_is_no_overhead():
    meter, burnt, may_end = Meter(lambda: (0, 0)), threading.Event(), threading.Event()

    def prepare():
        with meter.preparing():
            burn(0.2)
            burnt.set()
            may_end.wait()

    before, thread = meter.read(), threading.Thread(target=prepare)
    thread.start()
    burnt.wait()
    during = meter.read()
    may_end.set()
    thread.join()
    for spent in (during.since(before), meter.read().since(before)):
        assert [ns / 1e9 for ns in spent] == pytest.approx([0, 0, 0.2], abs=0.02)


def test_shared_work_is_charged_to_each_policy_in_full_and_to_the_node_once():
    meter = Meter(lambda: (0, 0))
    meter.track_only(["a", "b"])
    meter.charge(["a", "b", "gone"], 700)
    assert [meter.read(uid).work_ns for uid in ("a", "b", None)] == [700, 700, 700]


def test_what_one_policy_causes_is_no_overhead_to_another():
    meter = Meter(lambda: (0, 0))
    meter.track_only(["a", "b"])
    before = {uid: meter.read(uid) for uid in "ab"}
    with meter.attending_to(["a"]):
        burn(0.1)
        with meter.working_for(["b"]):
            burn(0.05)

    spent = {uid: [ns / 1e9 for ns in meter.read(uid).since(was)] for uid, was in before.items()}
    assert spent["a"] == pytest.approx([0, 0.1, 0], abs=0.02)
    assert spent["b"] == pytest.approx([0.05, 0, 0], abs=0.02)


def test_of_work_that_grows_with_its_neighbours_a_policy_pays_its_own_part():
    meter = Meter(lambda: (0, 0))
    meter.track_only(["a"])
    before = meter.read()
    with meter.attending_to(["a"], among=200):
        burn(0.2)
    assert meter.read("a").fixed_ns / 1e9 == pytest.approx(0.001, rel=0.1)
    assert meter.read().since(before).fixed_ns / 1e9 == pytest.approx(0.2, abs=0.02)


def test_a_collection_of_everyones_garbage_is_not_the_work_of_whoever_set_it_off():
    meter, neighbours_objects = Meter(lambda: (0, 0)), [[] for _ in range(500_000)]
    meter.track_only(["a"])
    before = meter.read()
    gc.callbacks.append(meter.on_collection)
    with meter.working_for(["a"]):
        gc.collect()
    gc.callbacks.remove(meter.on_collection)
    del neighbours_objects
    assert meter.read("a").work_ns < meter.read().since(before).fixed_ns / 10


def test_without_a_calibration_the_tax_is_unknown_rather_than_low():
    account = Account(10**9, 10**9, {ProfileKind.ON_CPU: Usage(interrupts=100, sample_ns=5)})
    assert not measurement(account, None).HasField("cost")
    assert measurement(account, 7000).cost.interrupt_ns == 700_000
