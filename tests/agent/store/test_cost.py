import resource
import time
from types import SimpleNamespace

import pytest

from fleetprof_agent.store import compaction
from fleetprof_agent.system.meter import Meter
from tests.support.store import HOUR, at


def children_ns():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) * 1e9


def test_a_query_is_charged_whole_as_work_done_once(bench):
    bench.sample({at("f"): 1})
    before_ns = children_ns()
    bench.fetch()
    assert bench.charges == [([], pytest.approx(children_ns() - before_ns, rel=0.01))]


@pytest.mark.parametrize(("intervals", "seconds", "term_s"), [(3, 10, HOUR), (60, 300, 5 * HOUR)])
def test_a_merge_is_charged_to_its_policy_evenly(bench, monkeypatch, intervals, seconds, term_s):
    monkeypatch.setattr(compaction, "time", SimpleNamespace(monotonic=lambda: bench.boot_ns / 1e9))
    for _ in range(intervals):
        bench.sample({at("f"): 1}, seconds=seconds)
    bench.wait(3 * HOUR)
    before_ns = children_ns()
    bench.merge()
    spent_ns = children_ns() - before_ns
    for names in (("p", "bystander"), ("p", "bystander"), ("bystander",), ("bystander",)):
        bench.wait(term_s // 10)
        bench.compactor.charge_due({name: f"u-{name}" for name in names})
    tenth, rest = (pytest.approx(spent_ns * share, rel=0.01) for share in (0.1, 0.8))
    assert bench.charges == [(["u-p"], tenth), (["u-p"], tenth), ([], rest)]


def test_a_childs_work_is_the_policys_and_takes_nothing_from_the_overhead():
    meter, day_ns = Meter(lambda: (0, 0)), 24 * HOUR * 10**9
    meter.track_only(["a", "b"])
    with meter.preparing():
        meter.add_child_work(["a"], day_ns)
    assert [meter.read(uid).work_ns for uid in ("a", "b", None)] == [day_ns, 0, day_ns]
    for part in (meter.read().fixed_ns, meter.read().preparation_ns):
        assert 0 <= part <= time.process_time_ns()
