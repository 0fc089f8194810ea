"""Tables and mappings follow what processes and policies do, within their bounds."""

import platform
import shutil
from pathlib import Path

import pytest

from benchmarks.programs import compile_c
from fleetprof_agent.unwind import loaded_tables
from fleetprof_agent.unwind.job import UNWIND_TABLE
from fleetprof_agent.unwind.maps import BYTES_PER_PAGE
from fleetprof_agent.unwind.stops import Stop
from fleetprof_agent.worker.client import WorkerClient
from fleetprof_agent.worker.messages import Answer, Status
from tests.support.engine import descriptors, names
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.unwinding import SampledNode, unwinding

pytestmark = [
    pytest.mark.bpf,
    pytest.mark.shares,
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"),
]
SORTING = "leaf compare * sort_numbers main *"
SAME_BUILD_ID = "-Wl,--build-id=0x0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lives")


@pytest.fixture(scope="module")
def program(folder):
    return compile_c("frameless.c", folder / "frameless", SAME_BUILD_ID)


@pytest.fixture(scope="module")
def running():
    with SampledNode() as node:
        yield node


@pytest.fixture
def node(running):
    yield running
    running.end("")
    running.engine.apply(
        **dict.fromkeys(each.uid for each in running.engine.snapshot.report.policies)
    )
    running.engine.wait(
        lambda: running.unwinder.map_bytes == 0, "the tables to go with the policies"
    )


def test_policies_that_share_a_tick_each_get_their_own_way(node, program):
    node.start("app", program, "chained")
    node.engine.apply(pointers=unwinding("FramePointer", all=True))
    node.wait("pointers", 10)
    assert node.unwinder.map_bytes == 0

    node.engine.apply(
        auto=unwinding(all=True),
        short=unwinding(depth=2, all=True),
        dwarf=unwinding("Dwarf", all=True),
        elsewhere=unwinding(cgroups=[node.workloads.cgroup("empty")]),
    )
    expected = {
        "auto": "leaf undescribed_with_chain main *",
        "short": "leaf undescribed_with_chain [truncated]",
        "dwarf": "leaf undescribed_with_chain [incomplete]",
        "pointers": "leaf [incomplete]",
    }
    node.wait("auto", 1)
    for name, chain in expected.items():
        sampled = node.wait(name, 300)
        assert sampled.chains.most_common(1)[0][0] == chain
    assert set(node.sampled("dwarf").stops) == {Stop.NO_UNWIND_INFO}
    assert set(node.sampled("pointers").stops) == {Stop.BROKEN_CHAIN}
    for name in (*expected, "elsewhere"):
        assert node.engine.profiles[name].ledger.balanced
    assert node.engine.profiles["elsewhere"].ledger.filtered > 0


def test_the_deepest_stack_is_cut_at_the_deepest_depth_for_both_ways(node, program):
    node.start("app", program, "deep", 600)
    node.engine.apply(deep=unwinding(all=True), beside=unwinding("FramePointer", all=True))
    chain = node.wait("deep", 100).chains.most_common(1)[0][0]
    assert chain == f"leaf {'descend ' * 511}[truncated]"
    assert node.engine.profiles["beside"].ledger.recorded > 0
    assert node.engine.profiles["deep"].ledger.balanced


def test_copies_share_a_table_and_a_forged_build_id_does_not(node, program, folder):
    forged = compile_c("frameless.c", folder / "forged", "-O0", SAME_BUILD_ID)
    copy = shutil.copy(program, folder / "copy")
    node.engine.apply(forgery=unwinding(all=True))
    tables = []
    for path in (forged, program, copy):
        node.start("app", path, "sort", 300)  # A leaf that is the hottest under emulation too.
        sampled = node.wait("forgery", 300, process=Path(path).name)
        assert sampled.complete_share >= 0.99, str(sampled)
        assert sampled.chains.most_common(1)[0][0] == SORTING
        files, inode = dict(node.unwinder.tables._identities), Path(path).stat().st_ino
        tables += [file.table for identity, file in files.items() if identity.inode == inode]
        node.end("app")
    of_forged, of_program, of_copy = tables
    assert of_program is of_copy
    assert of_forged.digest != of_program.digest


def test_a_library_in_anothers_place_is_never_unwound_by_its_table(node, program, folder):
    plugins = [
        compile_c("plugin.c", folder / f"{size}.so", "-shared", "-fPIC", f"-DFRAME_BYTES={size}")
        for size in (1024, 2048)
    ]
    workload = node.start("app", program, "plugins", 300_000_000, *plugins)
    node.engine.apply(plugins=unwinding(all=True))
    addresses = {}

    def both_came_out_whole():
        for line in Path(f"/proc/{workload.pid}/maps").read_text().splitlines():
            if " r-xp " in line and line.split()[-1] in plugins:
                addresses[line.split()[-1]] = line.split()[0]
        counts = node.sampled("plugins").counts
        whole = {
            s.frames[1].binary for s in counts if names(s)[1:4] == ["run", "use_plugin", "main"]
        }
        return whole == set(plugins) == set(addresses)

    node.engine.wait(both_came_out_whole)
    assert len(set(addresses.values())) == 1
    chains = node.sampled("plugins").chains
    through_plugin = {chain for chain in chains if chain.startswith("leaf run ")}
    assert through_plugin <= {"leaf run use_plugin main *", "leaf run [incomplete]"}


def test_processes_that_fork_exec_and_exit_come_out_right_and_leave_nothing(node, program, folder):
    """Both programs are at one fixed address, so mappings that outlived an exec would fit."""
    first = compile_c("frameless.c", folder / "first", "-no-pie")
    second = compile_c("frameless.c", folder / "second", "-no-pie", "-O0")
    node.engine.apply(churn=unwinding(hz=1999, all=True))
    node.start("execs", first, "forks", second, "once", 20_000_000)
    node.start("forks", program, "forks")
    seen, held = set(), []

    def many_have_ended():
        sampled = node.sampled("churn")
        seen.update(stack.pid for stack in sampled.counts)
        held.append((node.unwinder._pages, descriptors(kind="bpf-map")))
        return len(seen) > 300 and {"leaf main *", "leaf fork_and_wait main *"} <= set(
            sampled.chains
        )

    node.engine.wait(many_have_ended)
    assert max(pages for pages, _ in held) < 20
    assert max(maps for _, maps in held) <= min(maps for _, maps in held) + 2
    for chain in node.sampled("churn", process="second").chains:
        if chain.startswith("leaf"):
            assert chain in ("leaf main *", "leaf main", "leaf [incomplete]")


def test_a_process_with_more_mappings_than_a_page_holds(node, program, folder):
    library = compile_c("plugin.c", folder / "any.so", "-shared", "-fPIC", "-DFRAME_BYTES=64")
    copies = [shutil.copy(library, folder / f"preloaded-{n}.so") for n in range(100)]
    node.start("app", "env", f"LD_PRELOAD={':'.join(map(str, copies))}", program, "sort")
    node.engine.apply(many=unwinding(all=True))
    sampled = node.wait("many", 300)
    assert sampled.complete_share >= 0.99, str(sampled)
    assert node.unwinder.map_bytes - node.unwinder.tables.bytes > 3 * BYTES_PER_PAGE


def test_a_table_that_does_not_fit_says_so_and_gets_an_idle_ones_room(
    node, program, folder, monkeypatch
):
    """A static program's table is about 70 KB, and the limit is made to hold one."""
    builds = [compile_c("frameless.c", folder / f"O{n}", "-static", f"-O{n}") for n in (1, 2)]
    first = node.start("one", builds[0], "sort")
    # Or the tables of what it is before its exec would count towards the limit.
    node.engine.wait(lambda: Path(f"/proc/{first.pid}/comm").read_text() == "O1\n")
    node.engine.apply(tight=unwinding(all=True))
    node.wait("tight", 10, process="O1")
    limit, sampler = node.unwinder.map_bytes * 3 // 2, node.engine._engine._profiler.kernel.sampler
    monkeypatch.setattr(sampler, "_bytes_for_tables", lambda _: limit)
    monkeypatch.setattr(loaded_tables, "RETRY_S", 0.5)
    node.engine.apply(tight=unwinding(all=True))

    node.start("two", builds[1], "sort")
    node.engine.wait(lambda: node.sampled("tight", "O2").stops[Stop.NO_TABLE_MEMORY] > 10)
    node.engine.wait(
        lambda: [n.reason for n in node.engine.report("tight").notices].count("UnwindMemoryFull")
    )
    assert node.sampled("tight", "O1").complete_share >= 0.99

    node.end("one")
    monkeypatch.setattr(loaded_tables, "IN_USE_S", 1.5)
    node.engine.wait(lambda: node.sampled("tight", "O2").chains[SORTING])
    assert node.unwinder.map_bytes <= limit


def test_a_namespace_whose_tables_fill_the_room_gives_up_some_for_another(
    node, folder, monkeypatch
):
    """The limit is made to hold two static programs' tables, and all three stay in use."""
    levels = {"S1": "-O0", "S2": "-O1", "S3": "-O2"}
    builds = [compile_c("frameless.c", folder / n, "-static", level) for n, level in levels.items()]
    victim = node.workloads.tree.id_of(node.workloads.cgroup("victim"))
    scheduler = node.engine.sampler.scheduler
    monkeypatch.setattr(
        scheduler, "namespace_of", lambda each: "victim" if each == victim else "hog"
    )
    for cgroup, build in zip(("hog", "hog", "victim"), builds, strict=True):
        comm = Path(f"/proc/{node.start(cgroup, build, 'sort').pid}/comm")
        node.engine.wait(lambda comm=comm: comm.read_text().startswith("S"))
    node.engine.apply(full=unwinding(cgroups=[node.workloads.path("hog")]))
    for name in ("S1", "S2"):
        node.wait("full", 10, process=name)
    limit = node.unwinder.map_bytes * 5 // 4
    monkeypatch.setattr(node.engine.sampler, "_bytes_for_tables", lambda _: limit)

    node.engine.apply(full=unwinding(all=True))
    assert node.wait("full", 100, process="S3").complete_share >= 0.99
    assert node.unwinder.map_bytes <= limit
    node.engine.wait(lambda: node.sampled("full").stops[Stop.NO_TABLE_MEMORY])
    assert not node.sampled("full", "S3").stops[Stop.NO_TABLE_MEMORY]


def test_a_table_whose_build_fails_says_why_and_is_tried_again(node, program, folder, monkeypatch):
    doomed, build = shutil.copy(program, folder / "doomed"), WorkerClient.start
    failing = {(UNWIND_TABLE.function, doomed.stat().st_size)}

    def build_or_fail(builder, job, *rest):
        if (job.function, job.size) in failing:
            return Answer(Status.TRY_LATER, "the worker was killed")
        return build(builder, job, *rest)

    monkeypatch.setattr(WorkerClient, "start", build_or_fail)
    monkeypatch.setattr(loaded_tables, "RETRY_S", 0.5)
    node.start("doomed", doomed, "sort")
    node.engine.apply(failing=unwinding(all=True))

    def blamed():
        culprits = node.engine.report("failing").measurement.quality.culprits
        return next((each for each in culprits if each.reason == "UnwindTableFailed"), None)

    culprit = node.engine.wait(blamed)
    assert culprit.binary == str(doomed)
    assert "could not be built: the worker was killed" in culprit.message
    assert not node.sampled("failing", "doomed").chains[SORTING]

    failing.clear()
    node.engine._engine._profiler.kernel.sampler.scheduler._retry_at.clear()
    node.engine.wait(lambda: node.sampled("failing", "doomed").chains[SORTING])
