"""A cart of known shape in each language, started before the policy and after it."""

import json
from dataclasses import replace

import pytest

from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import FrameKind
from fleetprof.profiles.pprof import write_profile
from tests.support import not_emulated
from tests.support.cli import fleetprof
from tests.support.languages import BUILDS, record_running_carts, sample_new_cart
from tools.shops.quality import is_complete, share, where, worst
from tools.shops.shape import SHARES, Shape

pytestmark = [pytest.mark.bpf, pytest.mark.shares, not_emulated.TOO_LONG, pytest.mark.timeout(400)]


@pytest.fixture(scope="module", params=BUILDS)
def build(request):
    return request.param


@pytest.fixture(scope="module")
def running(build):
    return record_running_carts(build)


@pytest.fixture(scope="module")
def new(build):
    return sample_new_cart(build)


@pytest.fixture(params=["running", "new"])
def cart(request, build):
    """The run, its shape, and its samples that are in the cart's own functions."""
    run, shape = request.getfixturevalue(request.param), Shape(build, request.param == "new")
    served = where(run.counts, shape.is_served)
    assert served.total() >= 1000, str(run)
    return run, shape, served


def test_stacks_are_complete_and_named_from_the_first_sample(cart):
    run, _, _ = cart
    assert run.complete >= 0.99 and run.quality.named >= 0.99, str(run)


def test_shares_are_those_of_the_source(cart):
    _, shape, served = cart
    assert shape.shares(served) == pytest.approx(SHARES, abs=0.03)


def test_each_function_has_its_true_callers_though_it_is_inlined(cart):
    _, shape, served = cart
    assert share(served, shape.has_wrong_callers) <= 0.005, worst(served, shape.has_wrong_callers)


def test_each_frame_has_its_file_and_line(cart):
    _, shape, served = cart
    assert share(served, shape.has_wrong_places) <= 0.01, worst(served, shape.has_wrong_places)


def test_a_loop_is_its_functions_own_time(cart):
    _, shape, served = cart

    def is_elsewhere(stack):
        leaf = next(frame for frame in stack.frames if frame.kind != FrameKind.KERNEL)
        return shape.function_of(leaf) != "price"

    priced = where(served, shape.is_priced)
    assert priced.total() >= 0.9 * served.total(), worst(served, is_elsewhere)
    # An interpreter calls helpers of its own, which are native frames above the function.
    if cart[0].build.language in ("java", "node") and cart[0].build.mode != "interpreter":
        assert share(priced, is_elsewhere) <= 0.05, worst(priced, is_elsewhere)


def test_native_frames_lie_where_native_code_calls_back(cart, build):
    _, shape, served = cart
    wanted = {
        "java": ["through_native", "Java_shop_Cart_relay", "shop.Cart.relay"],
        "node": ["napi_call_function", "through_native", "relay"],
        "ruby": ["block in Shop::Cart#ship", "rb_yield", "Array#sum"],
        "php": ["zend_call_function", "array_map"],
    }[build.language]

    def lacks_them(stack):
        names = iter(frame.name for frame in shape.between(stack, "ship", "weigh"))
        return not all(name in names for name in wanted)

    shipped = where(served, lambda stack: {"ship", "weigh"} <= set(shape.path(stack)))
    assert shipped and share(shipped, lacks_them) <= 0.02, worst(shipped, lacks_them)


@pytest.mark.parametrize("which", ["blocks", "asleep"])
def test_off_cpu_time_is_where_the_thread_rests(running, build, which):
    shape = Shape(build)
    blocks = getattr(running, which)
    own = where(blocks, lambda stack: stack.state == "sleeping" and shape.path(stack))

    def is_wrong(stack):
        is_right = shape.path(stack) == ("serve", "rest") and not shape.has_wrong_places(stack)
        return not (is_right and is_complete(stack))

    assert own, worst(blocks, bool)
    # The rest is the time for which a JVM's safepoints hold the thread.
    assert share(own, is_wrong) <= 0.1, worst(own, is_wrong)
    assert share(blocks, is_complete) >= 0.99, worst(blocks, lambda stack: not is_complete(stack))


def test_a_restart_and_a_new_comment_change_no_name(running, new, build, tmp_path):
    shape = Shape(build)

    def write(run, name):
        """Only the time in `price`, since one run also rests, and the other also starts."""
        counts = where(run.counts, shape.is_priced)
        ledger = Ledger(ticks=counts.total(), recorded=counts.total())
        priced = [replace(run.profile.intervals[0], counts=counts, ledger=ledger)]
        write_profile(replace(run.profile, intervals=priced), tmp_path / name)
        return tmp_path / name

    files = write(running, "before.pb.gz"), write(new, "after.pb.gz")
    compared = fleetprof("report", "--json", "--limit=0", "--diff", *files)
    assert compared.returncode == 0, compared.stderr
    own = {
        (row["name"], row["file"]): sorted([row["baseTotalShare"], row["totalShare"]])
        for row in json.loads(compared.stdout)["functions"]
        if row["kind"] == build.kind
    }
    assert len(own) >= 8
    assert {each: (less, more) for each, (less, more) in own.items() if more - less > 0.06} == {}
