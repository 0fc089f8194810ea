"""Real JVMs under the real engine, where tests/languages does not go."""

import platform
import re

import pytest

from tests.support import not_emulated
from tests.support.containers import APP
from tests.support.jvm import versions
from tests.support.languages import watched
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tools.shops.commands import SOURCES, compile_java
from tools.shops.quality import is_complete, share, where, worst

pytestmark = [
    pytest.mark.bpf,
    pytest.mark.shares,
    pytest.mark.timeout(400),
    not_emulated.TOO_LONG,
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}Java"),
]


def sample(build, name, *flags):
    """1,200 samples from when the JVM has started."""
    with watched() as (node, container):
        compile_java(SOURCES / "java" / f"{name}.java", container.folder)
        container.start([str(build.program), *build.flags, *flags, "-cp", str(APP), name])
        first = node.wait("shop", 800).counts
        return node.wait("shop", first.total() + 1200).counts - first


def path(stack):
    return " ".join(frame.name for frame in reversed(stack.frames))


@pytest.mark.parametrize("counters", ["+", pytest.param("-", marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", versions("default", "interpreter"))
def test_a_class_never_has_the_name_of_one_that_was_unloaded_from_its_place(build, counters):
    # Or the instructions that choose among those would count as the first of them.
    apart = "-XX:CompileCommand=dontinline,Churn.by*"
    counts = sample(build, "Churn", "-Xmx32m", apart, f"-XX:{counters}UsePerfData")

    def serial_and_callee(stack):
        found = re.search(r"Gen(\d+)\.run Churn\.work Churn\.by(\d)", path(stack))
        return found and (int(found[1]), int(found[2]))

    pairs = set(filter(None, map(serial_and_callee, counts)))
    assert len(pairs) >= 4, worst(counts, bool)
    assert [(serial, callee) for serial, callee in pairs if serial % 3 != callee] == []
    assert share(counts, is_complete) >= 0.99, worst(counts, lambda it: not is_complete(it))


@pytest.mark.parametrize("build", versions("default", "parallel", "zgc", "interpreter", since=21))
def test_a_virtual_thread_has_the_frames_that_wait_in_the_heap(build):
    counts = sample(build, "Virtual", "-Xmx64m")
    whole = re.compile(
        r".*ForkJoinWorkerThread\.run .*Continuation\.enterSpecial .*Virtual\.task Virtual\.outer"
        r"(( Virtual\.descend){60} Virtual\.workAt60|( Virtual\.descend){30} Virtual\.workAt30) .*"
    )

    def is_wrong(stack):
        return not (is_complete(stack) and whole.fullmatch(path(stack)))

    working = where(counts, lambda stack: "Virtual.work" in path(stack).split())
    assert working.total() >= 700
    assert share(working, is_wrong) <= 0.01, worst(working, is_wrong)
