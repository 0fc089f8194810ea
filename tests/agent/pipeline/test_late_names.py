"""Frames that are written before their symbols come, on the real engine."""

import os
import shutil
import subprocess

import pytest

from fleetprof.profiles.renaming import named_once
from fleetprof_agent.pipeline import writer
from fleetprof_agent.symbols import debug_files, loader
from fleetprof_agent.symbols.debug_files import DebugSources
from fleetprof_agent.worker.runner import Runner
from tests.support.debug_files import by_build_id, place, split
from tests.support.engine import LiveEngine, by_leaf, by_pid, counts_of, names, spec
from tests.support.puppet import build_id_of
from tests.support.sleepers import off_cpu_spec
from tests.support.workloads import built

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


@pytest.fixture
def held(monkeypatch):
    """Injected fault: the worker gets round to no job of the kinds in this set."""
    kinds, may_run = {loader.SYMBOLS, loader.KERNEL_SYMBOLS, loader.BUILD_ID}, Runner.may_run
    monkeypatch.setattr(
        Runner, "may_run", lambda self, task, at: task.kind not in kinds and may_run(self, task, at)
    )
    monkeypatch.setattr(writer, "_SYMBOL_WAIT_S", 0.2)
    return kinds


def frames_in(intervals, binary):
    stacks = (stack for each in intervals[:] for stack in each.counts)
    return {frame for stack in stacks for frame in stack.frames if frame.binary == str(binary)}


def sampled_and_ended(engine, workload):
    """So no later sample has its addresses."""
    engine.wait(lambda: by_pid(engine.counts("p"))[workload.pid] > 50)
    workload.kill()
    return workload.pid


def test_two_files_at_one_path_each_get_their_own_names_afterwards(held, workloads, tmp_path):
    path, pids = tmp_path / "app", {}
    with LiveEngine(workloads.root) as engine:
        engine.apply(p=spec(hz=199, all=True))
        for name in ("old_leaf", "new_leaf"):
            path.unlink(missing_ok=True)
            shutil.copy(built("shapes", f"-Dleaf={name}", "-Wl,--build-id=none"), path)
            workload = workloads.hold("app", path, "deep", 3).go()
            pids[sampled_and_ended(engine, workload)] = name
        sampled_and_ended(engine, workloads.start("app", "kernel"))
        intervals = engine.profiles["p"].intervals
        assert not any(each.is_named for each in frames_in(intervals, path))
        assert not any(each.is_named for each in frames_in(intervals, "[kernel]"))
        held.clear()

        def is_told():
            told = {frame.name for each in intervals[:] for frame in each.late_names.values()}
            return {"old_leaf", "new_leaf", "vfs_read"} <= told

        engine.wait(is_told, "late names")
    merged = named_once(intervals)
    assert sum(each.counts.total() for each in merged) == engine.counts("p").total()
    assert all(each.is_named for each in frames_in(merged, path))
    assert "vfs_read" in {each.name for each in frames_in(merged, "[kernel]")}
    stacks = (stack for each in merged for stack in each.counts)
    leaves = {(s.pid, name) for s in stacks for name in names(s) if name in pids.values()}
    assert leaves == set(pids.items())


def test_a_large_files_frames_have_its_build_id_before_its_table(held, workloads, tmp_path):
    path = shutil.copy(built("shapes", "-Wl,--build-id"), tmp_path / "large")
    os.truncate(path, 5 << 20)
    held.remove(loader.BUILD_ID)
    workloads.hold("app", path, "deep", 3).go()
    with LiveEngine(workloads.root) as engine:
        engine.apply(p=spec(hz=199, kernel=False, all=True))
        intervals = engine.profiles["p"].intervals
        engine.wait(lambda: any(each.untagged.build_id for each in frames_in(intervals, path)))
        engine.stop(symbol_wait_s=0)
    frames = frames_in(named_once(intervals), path)
    assert {(each.build_id, each.is_named) for each in frames} == {(build_id_of(path), False)}


def test_a_debug_file_that_turns_up_names_stacks_that_were_named_for_good(
    workloads, tmp_path, monkeypatch
):
    monkeypatch.setattr(debug_files, "MISS_RETRY_S", 0)
    path, folder = tmp_path / "app", tmp_path / "debug"
    shutil.copy(built("shapes", "-Wl,--build-id"), path)
    debug = split(path)
    folder.mkdir()
    with LiveEngine(workloads.root, debug_sources=DebugSources((folder,))) as engine:
        engine.apply(p=off_cpu_spec(both=True, hz=199, kernel=False, all=True))
        first = workloads.hold("app", path, "deep", 3).go()
        engine.wait_for_samples("p", 100)
        subprocess.run(["kill", "-STOP", str(first.pid)], check=True)

        def lasting_block():
            """Its own frames, in the latest interval."""
            counts = engine.blocks["p"].intervals[-1].counts
            own = [stack for stack in counts if stack.pid == first.pid]
            frames = own[0].frames if len(own) == 1 else ()
            return [each for each in frames if each.binary == str(path)]

        engine.wait(lambda: engine.blocks["p"].intervals and lasting_block())
        assert not any(each.is_named for each in lasting_block())
        place(debug, folder / by_build_id(path))
        workloads.hold("app", path, "deep", 4).go()
        engine.wait(lambda: "main" in [each.name for each in lasting_block()], "the block's name")
        engine.wait(lambda: by_leaf(engine.counts("p"))["leaf"])
    on_cpu = engine.profiles["p"]
    [before] = {name for name, n in by_leaf(counts_of(on_cpu)).items() if "app+" in name and n > 50}
    after = {each.name for each in frames_in(named_once(on_cpu.intervals), path)}
    assert before not in after and {"leaf", "descend", "main"} <= after
