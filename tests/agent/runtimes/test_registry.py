"""A runtime that the test makes up, as one folder and one name in the registry."""

import contextlib
import sys
from types import SimpleNamespace

import pytest

from fleetprof.profiles.model import INCOMPLETE, Frame
from fleetprof_agent import runtimes as package
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.worker.scheduler import JobScheduler

TOY = """
from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.runtimes.interface import FrameNamer, Runtime
from fleetprof_agent.system.problems import Problem

class Methods(FrameNamer):
    def __init__(self):
        self.names = {}
    def add_record(self, method, payload):
        self.names[method] = payload.decode().split()
        return len(payload)
    def is_final(self, words):
        return all(method in self.names for method, _ in words)
    def frames(self, image, words):
        for method, line in words:
            yield [Frame(n, FrameKind("toy"), line=line) for n in self.names.get(method, ["?"])]

class Toy(Runtime):
    MAPS = [("toy_processes", None, 1)]
    def note_process(self, key, image):
        if image.name == "toy":
            image.runtime_state[self] = key.pid
    def new_namer(self):
        return Methods()
    def problem_of(self, image):
        return self in image.runtime_state and Problem("ToyTooOld", str(image.runtime_state[self]))

RUNTIME = Toy
"""
IMAGE = ProcessImage(7, "toy", (), ())
NATIVE = [Frame(name) for name in ("write", "compiled", "call_stub", "interpreter", "main")]


@pytest.fixture
def runtimes(tmp_path, monkeypatch):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/runtime.py").write_text(TOY)
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    monkeypatch.setattr(package, "REGISTERED", (*package.REGISTERED, "toy"))
    with contextlib.closing(JobScheduler(BinaryCache())) as scheduler:
        yield Runtimes(scheduler, Meter(lambda: (0, 0)))
    for name in [each for each in sys.modules if each.startswith(f"{package.__name__}.toy")]:
        del sys.modules[name]


def words(runtime, *frames):
    return [word for place, *own in frames for word in (runtime.probe.tag | place << 32, *own)]


def names(table, native, words):
    frames, is_final = table.interleave(IMAGE, native, words)
    return " ".join(each.name for each in frames), is_final


def test_its_frames_replace_the_native_ones_that_they_run_in(runtimes):
    toy, table = runtimes.by_name["toy"], runtimes.new_table()
    stack = words(toy, (1, 10, 0), (3, 20, 0), (3, 30, 0))
    table.add_record(toy.probe.tag, 10, b"inlined hot")
    table.add_record(toy.probe.tag, 20, b"run")
    assert names(table, NATIVE, stack) == ("write inlined hot call_stub run ? main", False)
    table.add_record(toy.probe.tag, 30, b"start")
    assert names(table, NATIVE, stack) == ("write inlined hot call_stub run start main", True)
    cut = [*NATIVE[:2], INCOMPLETE]
    assert names(table, cut, stack) == ("write inlined hot run start [incomplete]", True)


def test_two_runtimes_share_one_stack(runtimes):
    toy, python, table = runtimes.by_name["toy"], runtimes.by_name["cpython"], runtimes.new_table()
    table.add_record(toy.probe.tag, 10, b"hot")
    outermost = (shared.RUNTIME_OUTERMOST | shared.RUNTIME_CALLED_FROM_C) << 32
    stack = words(toy, (1, 10, 0)) + words(python, (3, 10, outermost))
    assert names(table, [*NATIVE[:3], INCOMPLETE], stack) == (
        "write hot call_stub [python] [incomplete]",
        False,
    )


def test_it_hears_of_each_process_and_says_what_is_wrong_with_its_own(runtimes):
    table, images = runtimes.new_table(), [ProcessImage(7, name, (), ()) for name in ("toy", "sh")]
    for image in images:
        table.note_process(SimpleNamespace(pid=7, start_ns=1, exec_count=1, start_stack=1), image)
    assert [table.problems_of(each) for each in images] == [[("ToyTooOld", "7")], []]
    assert runtimes.map_bytes == 0
