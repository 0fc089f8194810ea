"""Tables and mappings follow what processes and policies do, within their bounds."""

import platform
import shutil
from pathlib import Path

import pytest

from benchmarks.programs import compile_c
from fleetprof_agent.unwind import store
from fleetprof_agent.unwind.maps import BYTES_PER_PAGE
from fleetprof_agent.unwind.product import UNWIND_TABLE
from fleetprof_agent.unwind.stops import Stop
from fleetprof_agent.worker.client import WorkerClient
from fleetprof_agent.worker.messages import Answer, Status
from tests.support.engine import descriptors, names
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.unwinding import Field, unwinding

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
    with Field() as field:
        yield field


@pytest.fixture
def field(running):
    yield running
    running.end("")
    running.engine.apply(
        **dict.fromkeys(each.uid for each in running.engine.snapshot.report.policies)
    )
    running.engine.wait(lambda: running.unwinder.bytes == 0, "the tables to go with the policies")


def test_policies_that_share_a_tick_each_get_their_own_way(field, program):
    field.start("app", program, "chained")
    field.engine.apply(pointers=unwinding("FramePointer", all=True))
    field.wait("pointers", 10)
    assert field.unwinder.bytes == 0

    field.engine.apply(
        auto=unwinding(all=True),
        short=unwinding(depth=2, all=True),
        dwarf=unwinding("Dwarf", all=True),
        elsewhere=unwinding(cgroups=[field.workloads.cgroup("empty")]),
    )
    expected = {
        "auto": "leaf undescribed_with_chain main *",
        "short": "leaf undescribed_with_chain [truncated]",
        "dwarf": "leaf undescribed_with_chain [incomplete]",
        "pointers": "leaf [incomplete]",
    }
    field.wait("auto", 1)
    for name, chain in expected.items():
        sampled = field.wait(name, 300)
        assert sampled.chains.most_common(1)[0][0] == chain
    assert set(field.sampled("dwarf").stops) == {Stop.NO_UNWIND_INFO}
    assert set(field.sampled("pointers").stops) == {Stop.BROKEN_CHAIN}
    for name in (*expected, "elsewhere"):
        assert field.engine.profiles[name].ledger.balanced
    assert field.engine.profiles["elsewhere"].ledger.filtered > 0


def test_the_deepest_stack_is_cut_at_the_deepest_depth_for_both_ways(field, program):
    field.start("app", program, "deep", 600)
    field.engine.apply(deep=unwinding(all=True), beside=unwinding("FramePointer", all=True))
    chain = field.wait("deep", 100).chains.most_common(1)[0][0]
    assert chain == f"leaf {'descend ' * 511}[truncated]"
    assert field.engine.profiles["beside"].ledger.recorded > 0
    assert field.engine.profiles["deep"].ledger.balanced


def test_copies_share_a_table_and_a_forged_build_id_does_not(field, program, folder):
    forged = compile_c("frameless.c", folder / "forged", "-O0", SAME_BUILD_ID)
    copy = shutil.copy(program, folder / "copy")
    field.engine.apply(forgery=unwinding(all=True))
    tables = []
    for path in (forged, program, copy):
        field.start("app", path, "sort", 300)  # A leaf that is the hottest under emulation too.
        sampled = field.wait("forgery", 300, process=Path(path).name)
        assert sampled.complete_share >= 0.99, str(sampled)
        assert sampled.chains.most_common(1)[0][0] == SORTING
        files, inode = dict(field.unwinder._tables._identities), Path(path).stat().st_ino
        tables += [file.table for identity, file in files.items() if identity.inode == inode]
        field.end("app")
    of_forged, of_program, of_copy = tables
    assert of_program is of_copy
    assert of_forged.digest != of_program.digest


def test_a_library_in_anothers_place_is_never_unwound_by_its_table(field, program, folder):
    plugins = [
        compile_c("plugin.c", folder / f"{size}.so", "-shared", "-fPIC", f"-DFRAME_BYTES={size}")
        for size in (1024, 2048)
    ]
    workload = field.start("app", program, "plugins", 300_000_000, *plugins)
    field.engine.apply(plugins=unwinding(all=True))
    addresses = {}

    def both_came_out_whole():
        for line in Path(f"/proc/{workload.pid}/maps").read_text().splitlines():
            if " r-xp " in line and line.split()[-1] in plugins:
                addresses[line.split()[-1]] = line.split()[0]
        counts = field.sampled("plugins", after_loading=False).counts
        whole = {
            s.frames[1].binary for s in counts if names(s)[1:4] == ["run", "use_plugin", "main"]
        }
        return whole == set(plugins) == set(addresses)

    field.engine.wait(both_came_out_whole)
    assert len(set(addresses.values())) == 1
    chains = field.sampled("plugins", after_loading=False).chains
    through_plugin = {chain for chain in chains if chain.startswith("leaf run ")}
    assert through_plugin <= {"leaf run use_plugin main *", "leaf run [incomplete]"}


def test_processes_that_fork_exec_and_exit_come_out_right_and_leave_nothing(field, program, folder):
    """Both programs are at one fixed address, so mappings that outlived an exec would fit."""
    first = compile_c("frameless.c", folder / "first", "-no-pie")
    second = compile_c("frameless.c", folder / "second", "-no-pie", "-O0")
    field.engine.apply(churn=unwinding(hz=1999, all=True))
    field.start("execs", first, "forks", second, "once", 20_000_000)
    field.start("forks", program, "forks")
    seen, held = set(), []

    def many_have_ended():
        sampled = field.sampled("churn", after_loading=False)
        seen.update(stack.pid for stack in sampled.counts)
        held.append((field.unwinder._pages, descriptors(kind="bpf-map")))
        return len(seen) > 300 and {"leaf main *", "leaf fork_and_wait main *"} <= set(
            sampled.chains
        )

    field.engine.wait(many_have_ended)
    assert max(pages for pages, _ in held) < 20
    assert max(maps for _, maps in held) <= min(maps for _, maps in held) + 2
    for chain in field.sampled("churn", process="second", after_loading=False).chains:
        if chain.startswith("leaf"):
            assert chain in ("leaf main *", "leaf main", "leaf [incomplete]")


def test_a_process_with_more_mappings_than_a_page_holds(field, program, folder):
    library = compile_c("plugin.c", folder / "any.so", "-shared", "-fPIC", "-DFRAME_BYTES=64")
    copies = [shutil.copy(library, folder / f"preloaded-{n}.so") for n in range(100)]
    field.start("app", "env", f"LD_PRELOAD={':'.join(map(str, copies))}", program, "sort")
    field.engine.apply(many=unwinding(all=True))
    sampled = field.wait("many", 300)
    assert sampled.complete_share >= 0.99, str(sampled)
    assert field.unwinder.bytes - field.unwinder._tables.bytes > 3 * BYTES_PER_PAGE


def test_a_table_that_does_not_fit_says_so_and_gets_an_idle_ones_room(
    field, program, folder, monkeypatch
):
    """A static program's table is about 70 KB, and the room is made to hold one."""
    builds = [compile_c("frameless.c", folder / f"O{n}", "-static", f"-O{n}") for n in (1, 2)]
    first = field.start("one", builds[0], "sort")
    # Or the tables of what it is before its exec would count towards the room.
    field.engine.wait(lambda: Path(f"/proc/{first.pid}/comm").read_text() == "O1\n")
    field.engine.apply(tight=unwinding(all=True))
    field.wait("tight", 10, process="O1")
    room, sampler = field.unwinder.bytes * 3 // 2, field.engine._engine._profiler.kernel.sampler
    monkeypatch.setattr(sampler, "_bytes_for_tables", lambda _: room)
    monkeypatch.setattr(store, "RETRY_S", 0.5)
    field.engine.apply(tight=unwinding(all=True))

    field.start("two", builds[1], "sort")
    field.engine.wait(lambda: field.sampled("tight", "O2").stops[Stop.NO_TABLE_MEMORY] > 10)
    field.engine.wait(
        lambda: [n.reason for n in field.engine.report("tight").notices].count("UnwindMemoryFull")
    )
    assert field.sampled("tight", "O1").complete_share >= 0.99

    field.end("one")
    monkeypatch.setattr(store, "IN_USE_S", 1.5)
    field.engine.wait(lambda: field.sampled("tight", "O2").chains[SORTING])
    assert field.unwinder.bytes <= room


def test_a_namespace_whose_tables_fill_the_room_gives_up_some_for_another(
    field, folder, monkeypatch
):
    """The room is made to hold two static programs' tables, and all three stay in use."""
    levels = {"S1": "-O0", "S2": "-O1", "S3": "-O2"}
    builds = [compile_c("frameless.c", folder / n, "-static", level) for n, level in levels.items()]
    victim = field.workloads.tree.id_of(field.workloads.cgroup("victim"))
    scheduler = field.engine._engine._profiler.kernel._scheduler
    monkeypatch.setattr(
        scheduler, "namespace_of", lambda each: "victim" if each == victim else "hog"
    )
    for cgroup, build in zip(("hog", "hog", "victim"), builds, strict=True):
        comm = Path(f"/proc/{field.start(cgroup, build, 'sort').pid}/comm")
        field.engine.wait(lambda comm=comm: comm.read_text().startswith("S"))
    field.engine.apply(full=unwinding(cgroups=[field.workloads.path("hog")]))
    for name in ("S1", "S2"):
        field.wait("full", 10, process=name)
    room = field.unwinder.bytes * 5 // 4
    monkeypatch.setattr(field.engine.sampler, "_bytes_for_tables", lambda _: room)

    field.engine.apply(full=unwinding(all=True))
    assert field.wait("full", 100, process="S3").complete_share >= 0.99
    assert field.unwinder.bytes <= room
    field.engine.wait(lambda: field.sampled("full").stops[Stop.NO_TABLE_MEMORY])
    assert not field.sampled("full", "S3").stops[Stop.NO_TABLE_MEMORY]


def test_a_table_whose_build_fails_says_why_and_is_tried_again(field, program, folder, monkeypatch):
    doomed, build = shutil.copy(program, folder / "doomed"), WorkerClient.start
    failing = {(UNWIND_TABLE.function, doomed.stat().st_size)}

    def build_or_fail(builder, job, *rest):
        if (job.function, job.size) in failing:
            return Answer(Status.TRY_LATER, "the worker was killed")
        return build(builder, job, *rest)

    monkeypatch.setattr(WorkerClient, "start", build_or_fail)
    monkeypatch.setattr(store, "RETRY_S", 0.5)
    field.start("doomed", doomed, "sort")
    field.engine.apply(failing=unwinding(all=True))

    def blamed():
        culprits = field.engine.report("failing").measurement.quality.culprits
        return next((each for each in culprits if each.reason == "UnwindTableFailed"), None)

    culprit = field.engine.wait(blamed)
    assert culprit.binary == str(doomed)
    assert "could not be built: the worker was killed" in culprit.message
    assert not field.sampled("failing", "doomed", after_loading=False).chains[SORTING]

    failing.clear()
    field.engine._engine._profiler.kernel.sampler.scheduler._retry_at.clear()
    field.engine.wait(lambda: field.sampled("failing", "doomed").chains[SORTING])
