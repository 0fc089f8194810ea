"""Processes that are gone before the worker has read any file have Python frames from the start.

tests/workloads/brief.py is in the target only while it runs Python code, so every sample counts.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

from fleetprof.profiles.model import FrameKind
from fleetprof_agent.bpfload import programs
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.worker.runner import Runner
from tests.support import pythons
from tests.support.engine import LiveEngine, names, spec
from tests.support.pythons import SNAKE, functions, python, python_frames, share, where
from tests.support.unwinding import bearable
from tests.support.workloads import SOURCES, Workloads, built
from tools.pythons import SUPPORTED

pytestmark = [pytest.mark.bpf, pytest.mark.shares]

BRIEF = SOURCES / "brief.py"
LOOP = "_PyEval_EvalFrameDefault"
TICKS, ENOUGH = 50, 10
"""An emulated CPU on a busy host misses many ticks."""


def _called_a_debug_build(folder):
    """The kernel reads its frames like any other's, and only its symbols say what it is."""
    option = "--add-symbol=_Py_NegativeRefcount=.text:0,global"
    subprocess.run(["objcopy", option, python("3.12"), folder / "python"], check=True)
    return pythons.at_home("3.12", folder / "python")


def _in_a_renamed_library(folder):
    *_, program = command = pythons.embedding("3.13")
    shutil.copy(program.with_name(pythons.libpython("3.13").name), folder / "libengine.so")
    return ["env", f"LD_PRELOAD={folder / 'libengine.so'}", *command]


def _after_many_keys(_):
    return ["env", f"LD_PRELOAD={built('many_keys', '-shared', '-fPIC')}", python("3.12")]


def _with_gevent(_):
    packages = Path(importlib.util.find_spec("gevent").origin).parents[1]
    return ["env", f"PYTHONPATH={packages}", sys.executable]


def _of(version):
    return lambda _: [python(version)]


SHOWN = {
    **{version: (_of(version), "plain") for version in SUPPORTED},
    "debian": (lambda _: [pythons.DEBIANS], "plain"),
    "embedded": (lambda _: pythons.embedding("3.13"), "plain"),
    "renamed-library": (_in_a_renamed_library, "plain"),
    "after-many-keys": (_after_many_keys, "plain"),
    "forked": (_of("3.11"), "forked"),
    "threaded": (_of("3.14"), "threaded"),
    "greenlet": (_with_gevent, "in_greenlet"),
    "awaited": (_of("3.13"), "awaited"),
}
# The thread's key stays with its first state in these, and the outer loop has no frames to show.
INNER = {f"subinterpreter-{each}": (_of(each), "in_subinterpreter") for each in ("3.10", "3.11")}
HIDDEN = {
    **{version: (_of(version), "plain") for version in pythons.UNSUPPORTED},
    "debug": (_called_a_debug_build, "plain"),
}


@pytest.fixture(scope="module")
def profiles(tmp_path_factory):
    """By case: the samples that have a user stack. `running` was there before the policy."""
    may_run, counts = threading.Event(), {}
    commands = {
        name: (command(tmp_path_factory.mktemp(name)), way)
        for name, (command, way) in (SHOWN | INNER | HIDDEN).items()
    }
    with (
        mock.patch.object(Runner, "may_run", lambda *_: may_run.is_set()),
        Workloads() as workloads,
        LiveEngine(workloads.root) as engine,
    ):
        cgroups = {name: workloads.cgroup(name) for name in (*commands, "running")}

        def start(name, command, way, ticks=TICKS):
            procs = workloads.tree.folder(cgroups[name]) / "cgroup.procs"
            arguments = [BRIEF, procs, 1000 * ticks // bearable(), way]
            return workloads.hold("outside", *command, "-S", *arguments).go(), procs

        running, procs = start("running", [python("3.12")], "plain", 10**9)
        engine.wait(procs.read_text, "the process to join")
        policy = spec(bearable(), 512, kernel=False, collection={"interval": "5m"})
        engine.apply(
            **{name: policy | {"target": {"cgroups": [path]}} for name, path in cgroups.items()}
        )
        for name, (command, way) in commands.items():
            start(name, command, way)[0].finish()
            running.kill()
        may_run.set()
        engine.stop(symbol_wait_s=600)
    for name in cgroups:
        counts[name] = where(engine.counts(name), lambda s: names(s) != ["[no user stack]"])
    return counts


def test_hardly_a_sample_lacks_python_frames(profiles):
    """Losing the first of each process would make 2%."""
    counts = sum((profiles[case] for case in (*SHOWN, *INNER, "running")), Counter())
    assert share(counts, lambda stack: {"work", "threaded"} & {*functions(stack)}) >= 0.995


@pytest.mark.parametrize("case", [*SHOWN, *INNER, "running"])
def test_each_process_has_its_own_frames(profiles, case):
    counts = profiles[case]
    assert counts.total() > ENOUGH
    assert share(counts, lambda stack: functions(stack)[:3] == ["spin", "key", "work"]) > 0.8


@pytest.mark.parametrize("case", [*SHOWN, "running"])
def test_they_wait_to_take_the_places_of_the_loops(profiles, case):
    def is_placed(stack):
        frames = names(stack)
        between = frames[frames.index("key") + 1 : frames.index("work")]
        return between and stack.frames[-1].kind is FrameKind.NATIVE and LOOP not in frames

    assert share(where(profiles[case], lambda stack: "spin" in names(stack)), is_placed) > 0.9


def test_a_greenlets_frames_end_at_its_first_function(profiles):
    spinning = where(profiles["greenlet"], lambda stack: "spin" in names(stack))
    assert {tuple(functions(stack)) for stack in spinning} == {("spin", "key", "work")}


@pytest.mark.parametrize("case", HIDDEN)
def test_no_sample_of_an_unsupported_build_has_any(profiles, case):
    assert profiles[case].total() > ENOUGH
    assert not where(profiles[case], python_frames)


def test_an_interpreter_that_starts_late_has_frames_from_its_first_sample(workloads, engine):
    """Its process has had many more samples by then than the kernel looks at eagerly."""
    *command, program = pythons.embedding("3.13")
    go = program.with_name("go")
    engine.apply(all=spec(bearable(), kernel=False, all=True))
    arguments = ["-S", BRIEF, os.devnull, 1000 * TICKS // bearable(), "plain"]
    workload = workloads.hold("app", *command, f"START_AFTER={go}", program, *arguments).go()
    engine.wait_for_samples("all", 1000)
    pythons.wait_for_preparation(engine)
    go.touch()
    workload.finish()
    engine.stop()
    counts = engine.counts("all")
    assert where(counts, python_frames).total() > ENOUGH
    # One may come just as the outermost loop starts or ends.
    assert where(counts, lambda s: LOOP in names(s) and not python_frames(s)).total() <= 1


def test_sampling_goes_on_if_the_reader_is_refused(workloads, engine, monkeypatch):
    """Injected fault: the kernel refuses the programs that have it."""
    refusal = ProblemError("ProgramRefused", "The kernel said no.")
    monkeypatch.setattr(programs.Programs, "add_runtime", mock.Mock(side_effect=refusal))
    workloads.hold("app", python("3.12"), SNAKE, "forever").go()
    engine.apply(all=spec(bearable(), all=True))

    def culprits():
        return Counter(each.reason for each in engine.report("all").measurement.quality.culprits)

    engine.wait(lambda: culprits()["PythonNotLoaded"], "the status")
    assert engine.counts("all") and not where(engine.counts("all"), python_frames)
