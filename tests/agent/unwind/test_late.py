"""Stacks that are sampled before their tables exist come out as whole as any later ones."""

import math
import platform
import re
from pathlib import Path
from unittest import mock

import pytest

from benchmarks.programs import compile_c, go
from fleetprof.profiles.model import INCOMPLETE
from fleetprof_agent.budgets.preparation import PreparationPace
from fleetprof_agent.collectors.offcpu.census import Census
from fleetprof_agent.pipeline import writer
from fleetprof_agent.unwind.late import finisher, memory
from fleetprof_agent.unwind.stops import Stop
from tests.support import not_emulated
from tests.support.engine import counts_of, names, tally
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.unwinding import SampledNode, unwinding

pytestmark = [
    pytest.mark.bpf,
    pytest.mark.shares,
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"),
]


class ColdNode(SampledNode):
    """Injected fault: no table is built while it is held."""

    is_held = True

    def __enter__(self):
        held = mock.patch.object(
            PreparationPace, "next_start", lambda *_, **__: math.inf if self.is_held else 0.0
        )
        self.enter_context(held)
        # A nap that is under way when a policy starts is not a kept stack: see test_census.py.
        self.enter_context(mock.patch.object(Census, "_begin", return_value=None))
        return super().__enter__()

    def __exit__(self, *details):
        self.is_held = False
        return super().__exit__(*details)

    @property
    def finisher(self):
        return self.engine.sampler.finisher

    def run(self, cgroup, *argv):
        """Returns once it is past its start."""
        pid = self.start(cgroup, *argv).pid
        program = Path(argv[0]).name

        def has_run():
            stat = Path(f"/proc/{pid}/stat").read_text()
            counted = Path(f"/proc/{pid}/schedstat").read_text().split()
            return f"({program})" in stat and (int(counted[0]) > 5e7 or int(counted[2]) > 100)

        self.engine.wait(has_run, program)

    def wait_for_ticks(self, policy, count):
        lifetime = self.engine._engine._profiler.runs[policy].accounts.lifetime
        self.engine.wait(lambda: lifetime.ledger.recorded >= count, "samples that have no table")

    def finish(self):
        """Everything ends before the first table is begun."""
        self.end("")
        policies = [each.uid for each in self.engine.snapshot.report.policies]
        self.engine.apply(**dict.fromkeys(policies))
        assert not self.finisher.is_idle
        self.is_held = False
        self.engine.wait(lambda: self.finisher.is_idle and self.unwinder.map_bytes == 0)
        assert self.finisher.room.bytes == 0
        self.engine.stop()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("late")


@pytest.fixture(scope="module")
def frameless(folder):
    return compile_c("frameless.c", folder / "frameless")


@pytest.fixture(scope="module")
def latecomer(folder):
    return compile_c("latecomer.c", folder / "latecomer")


@pytest.fixture
def node():
    with ColdNode() as cold:
        yield cold


def roots(counts, below="main"):
    """Each stack's frames from its leaf to that function, if it goes on to its real entry."""

    def own(stack):
        found = names(stack)
        return " ".join(found[: found.index(below) + 1]) if found[-1] == "_start" else found[-1]

    return tally(counts, own)


def test_each_policy_gets_its_stacks_though_they_and_the_process_have_ended(node, frameless):
    node.run("app", frameless, "chained")
    streamed = unwinding(all=True, hz=199, collection={"mode": "Stream"})
    node.engine.apply(
        auto=unwinding(all=True, hz=199),
        streamed=streamed,
        short=unwinding(all=True, hz=199, depth=2),
        dwarf=unwinding("Dwarf", all=True, hz=199),
    )
    node.wait_for_ticks("auto", 30)
    node.finish()

    whole = "leaf undescribed_with_chain main *"
    for policy, chain in {
        "auto": whole,
        "streamed": whole,
        "short": "leaf undescribed_with_chain [truncated]",
        "dwarf": "leaf undescribed_with_chain [incomplete]",
    }.items():
        sampled = node.sampled(policy)
        assert sampled.chains[chain] > 0.9 * sampled.counts.total() > 0, sampled.chains
        assert Stop.TABLE_NOT_READY not in sampled.stops


def test_threads_signals_on_their_own_stack_and_wide_frames(node, frameless, latecomer):
    commands = {
        "threads": (frameless, "threads", 3_000_000),
        "signal": (frameless, "signal"),
        "wide": (latecomer, "wide"),
        "wider": (latecomer, "wider"),
        "too_wide": (latecomer, "too_wide"),
    }
    for name, argv in commands.items():
        node.run(name, *argv)
    node.engine.apply(
        **{name: unwinding(cgroups=[node.workloads.path(name)], hz=199) for name in commands}
    )
    for name in commands:
        node.wait_for_ticks(name, 20)
    node.finish()

    for name in ("threads", "signal", "wide", "wider"):
        assert node.sampled(name).complete_share == 1, str(node.sampled(name))
    assert node.sampled("threads").chains["leaf in_thread *"]
    assert node.sampled("signal").chains["leaf on_signal * interrupted take_signal main *"]
    assert roots(node.sampled("wide").counts)["leaf wide main"]
    assert set(node.sampled("too_wide").stops) == {Stop.TOO_DEEP_TO_KEEP}


@not_emulated.TOO_LONG
def test_go_is_followed_from_its_own_stack_to_a_goroutines(node, folder):
    node.run("app", *go(folder).argv)
    node.engine.apply(go=unwinding(all=True, hz=499))
    node.wait_for_ticks("go", 500)
    node.finish()

    sampled = node.sampled("go")
    assert sampled.complete_share >= 0.99, str(sampled)
    switched = [s for s in sampled.counts if any("systemstack" in each for each in names(s))]
    assert any(names(stack)[-1].startswith("runtime.goexit") for stack in switched)


def test_a_thread_that_keeps_blocking_in_one_place_is_kept_once(node, latecomer):
    node.run("app", latecomer, "napping")
    node.engine.apply(naps=unwinding(all=True, more={"profiles": ["OffCPU"]}))
    node.engine.wait(lambda: node.engine.report("naps").measurement.off_cpu.blocks.recorded > 100)
    assert len(node.finisher._waiting) < 20
    node.finish()

    found = roots(counts_of(node.engine.blocks["naps"]))
    assert found and all(chain.endswith("count main") for chain in found), found


def test_what_is_kept_has_no_text_and_can_reach_no_disk(node, latecomer):
    node.run("app", latecomer, "secret")
    node.engine.apply(secret=unwinding(all=True, hz=199))
    node.wait_for_ticks("secret", 20)

    waiting = list(node.finisher._waiting)
    pages = [page for each in waiting for page in each.pages.values()]
    assert pages
    assert not any(b"hunter2" in page[:] for page in pages)
    assert not any(b"hunter2" in bytes(each.kept.start) for each in waiting)
    areas = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    for page in pages:
        (flags,) = [f for start, end, f in areas if int(start, 16) <= page.address < int(end, 16)]
        assert {"lo", "dd"} <= set(flags.split())  # Locked, and not dumped.
    del waiting, pages, page
    node.finish()
    assert roots(node.sampled("secret").counts)["leaf hold_secret main"]


def test_a_cgroup_that_fills_the_room_is_told_so_and_leaves_some(node, latecomer, monkeypatch):
    monkeypatch.setattr(memory, "MAX_BYTES", 512 << 10)
    node.run("hog", latecomer, "varied")
    node.engine.apply(hog=unwinding(cgroups=[node.workloads.path("hog")]))
    node.wait_for_ticks("hog", 200)
    assert 0.6 * memory.MAX_BYTES < node.finisher.room.bytes < 0.8 * memory.MAX_BYTES

    def group_of(name):
        return memory._group_of(node.workloads.tree.id_of(node.workloads.cgroup(name)))

    other = next(name for name in "abcdefgh" if group_of(name) != group_of("hog"))
    node.run(other, latecomer, "napping")
    naps = unwinding(cgroups=[node.workloads.path(other)], more={"profiles": ["OffCPU"]})
    node.engine.apply(other=naps)
    node.engine.wait(lambda: node.engine.report("other").measurement.off_cpu.blocks.recorded > 10)
    node.finish()

    hog = node.sampled("hog")
    assert set(hog.stops) == {Stop.NO_ROOM_TO_KEEP}
    assert roots(hog.counts)["leaf count main"] > 30
    ledger = node.engine.profiles["hog"].ledger
    assert ledger.map_full == ledger.buffer_full == 0
    assert INCOMPLETE.name not in roots(counts_of(node.engine.blocks["other"]))


def test_a_table_that_never_comes_holds_neither_memory_nor_the_profile(
    node, frameless, monkeypatch
):
    monkeypatch.setattr(finisher, "MAX_WAIT_S", 0.5)
    monkeypatch.setattr(writer, "_SYMBOL_WAIT_S", 0.1)
    node.run("app", frameless, "sort")
    node.engine.apply(starved=unwinding(all=True, hz=199))
    assert set(node.wait("starved", 20).stops) == {Stop.TABLE_NOT_READY}
    node.end("app")
    node.engine.wait(lambda: node.finisher.is_idle and node.finisher.room.bytes == 0)


def test_nothing_is_kept_once_the_tables_are_there(node, frameless):
    node.is_held = False
    node.run("app", frameless, "sort")
    node.engine.apply(warm=unwinding(all=True))
    node.wait("warm", 50)
    ring = node.engine.sampler._kept._ring
    node.engine.wait_for_samples("warm", 1)
    node.engine.wait_for_samples("warm", 1)
    sent_bytes = ring.positions()[1]
    node.engine.wait_for_samples("warm", 200)
    assert ring.positions()[1] == sent_bytes > 0


def test_libraries_that_take_turns_at_one_address_are_each_unwound_by_their_own(frameless, folder):
    plugins = [
        compile_c("plugin.c", folder / f"{size}.so", "-shared", "-fPIC", f"-DFRAME_BYTES={size}")
        for size in (1024, 2048)
    ]
    with ColdNode() as node:
        node.run("app", frameless, "plugins", 10_000_000, *plugins)
        node.engine.apply(turns=unwinding(hz=499, all=True))
        node.wait_for_ticks("turns", 300)
        node.finish()
    sampled = node.sampled("turns")
    assert sampled.complete_share >= 0.98, str(sampled)
    assert {s.frames[1].binary for s in sampled.counts if names(s)[0] == "leaf"} == set(plugins)
