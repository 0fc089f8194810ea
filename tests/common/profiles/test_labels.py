import pickle

from fleetprof.profiles.labels import Labels, Pod
from fleetprof.profiles.model import Frame, FrameKind, totals_by
from tests.support.profiles import MAIN, stack, streamed

CART, PAY = (stack(MAIN).labelled(route=route) for route in ("/cart", "/pay"))
MOMENTS = {CART: [(1, 7), (2, 7)], PAY: [(3, 8)]}


def test_equal_sets_are_equal_however_they_were_made():
    pod = Pod("shop", "web-1")
    made = Labels.of(route="/cart", pid=0).with_pod(pod).updated({"process": "app", "state": ""})
    assert made == Labels.of(pod, process="app", route="/cart")
    assert (made.pod, made.with_pod(None).pod, made.get("thread")) == (pod, None, "")


def test_any_label_filters_and_groups_with_its_timestamps():
    interval = streamed(0, MOMENTS)
    assert totals_by(interval.counts, "route") == {"/cart": 2, "/pay": 1}
    paid = interval.where(lambda labels: labels.get("route") == "/pay")
    assert (paid.counts, paid.timeline) == ({PAY: 1}, {PAY: [(3, 8)]})
    grouped = interval.relabelled(lambda labels: labels.without("route"))
    assert grouped.counts == {stack(MAIN): 3}
    assert grouped.timeline == {stack(MAIN): [(1, 7), (2, 7), (3, 8)]}


def test_a_runtime_names_its_own_kind_of_frame():
    ruby = FrameKind("ruby")
    assert pickle.loads(pickle.dumps(ruby)) is FrameKind("ruby") is ruby
    assert Frame("total", ruby, file="cart.rb", line=3).function.file == "cart.rb"
    assert not Frame("total", FrameKind.JIT, file="cart.rb").function.file
