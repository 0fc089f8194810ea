"""Adopting real processes for a runtime that the test makes up. No BPF is loaded."""

import contextlib
import os
import re
import subprocess
import sys

import pytest

from fleetprof.api.reasons import StackReason
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.process.memory import MAX_READS, LiveMemory, ReadError
from fleetprof_agent.process.stat import ProcessKey, read_stat
from fleetprof_agent.runtimes import adopter, inspector
from fleetprof_agent.runtimes.adopting import AdoptingRuntime
from fleetprof_agent.runtimes.adoption import Adoption, NotReadyError, UnsupportedError
from fleetprof_agent.runtimes.probe import Probe
from fleetprof_agent.runtimes.recognition import Recognised, unpack
from fleetprof_agent.system.host import CLOCK_TICK_NS
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.unwind.ranges import AdoptedKey, CodeRanges
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.support.waiting import wait_for

pytestmark = pytest.mark.root

CGROUP_ID = 77
VM = """
import ctypes, os, sys
word = ctypes.c_uint64()
print(ctypes.addressof(word), flush=True)
for line in sys.stdin:
    if line == "exec\\n":
        os.execv("/bin/cat", ["cat"])
    word.value = int(line)
"""


class Toy(AdoptingRuntime):
    """A word in the process says how far it has come."""

    LANGUAGE, SUPPORTED, LIBRARIES = "Toy", "Toy 2", re.compile("toy")
    MACHINES = (os.uname().machine,)
    tries = 0

    def adopt(self, memory, found):
        self.tries += 1
        if not (version := memory.number(found.build["word"])):
            raise NotReadyError("it has not started")
        if version != 2:
            raise UnsupportedError(f"Toy {version}\x1b")
        return Adoption("offsets", [(4096, 8192)], (found.previous or 0) + 1, is_portable=True)


class Running:
    def __init__(self, process, toy):
        self.process, self.toy, self.word = process, toy, int(process.stdout.readline())
        self.stat = read_stat(process.pid)
        start_ns = self.stat.start_ticks * CLOCK_TICK_NS
        self.key = ProcessKey(process.pid, start_ns, 0, self.stat.start_stack)
        self.image = read_process(process.pid, toy.scheduler.binaries)
        self.image.owner.cgroup_id = CGROUP_ID

    def tell(self, line):
        os.write(self.process.stdin.fileno(), f"{line}\n".encode())

    def recognise(self, build=None):
        first = self.image.mappings[0]
        build = {"word": self.word} if build is None else build
        file = Recognised("toy", build, 0, first.offset, (1, 1))
        self.toy.adopter.take(self.key, self.image, first.binary, file)
        return self.toy.decided(self.image)


@pytest.fixture
def vm():
    probe = Probe("toy", 1, (), Meter(lambda: (0, 0)))
    probe._ranges = CodeRanges(None)
    argv = [sys.executable, "-S", "-c", VM]
    with (
        contextlib.closing(JobScheduler(BinaryCache())) as scheduler,
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
    ):
        toy = Toy(scheduler, probe)
        yield Running(process, toy)
        toy.review(is_sampling=False)


def test_a_runtime_that_is_starting_is_tried_until_it_has(vm, monkeypatch):
    monkeypatch.setattr(adopter, "STARTING_S", 1e3)
    decided = vm.recognise()
    wait_for(lambda: vm.toy.tries > 2)
    assert not decided.done() and not vm.toy.probe._offsets
    vm.tell(2)
    decided.result(60)
    assert (vm.toy.state_of(vm.image), vm.toy.problem_of(vm.image)) == (1, None)
    vm.recognise()
    wait_for(lambda: vm.toy.state_of(vm.process.pid) == 2)


def test_its_forks_and_its_program_are_still_served_once_it_has_gone(vm):
    vm.tell(2)
    vm.recognise().result(60)
    sizes, claims = (len(vm.stat.code), len(vm.stat.data)), vm.toy.probe._ranges._claims
    others = {
        AdoptedKey.of_family(vm.key, sizes): {1: [(4096, 8192)]},
        AdoptedKey.of_program(CGROUP_ID, sizes): {1: []},
    }
    assert claims == {AdoptedKey.of_process(vm.key): {1: [(4096, 8192)]}, **others}
    vm.process.kill()
    vm.process.wait()
    vm.toy.review(is_sampling=True)
    assert claims == others
    vm.toy.review(is_sampling=False)
    assert claims == {}


def test_a_file_gives_the_sizes_that_the_kernel_gives_its_process(vm):
    with open(f"/proc/{vm.process.pid}/exe", "rb") as file:
        assert inspector._sizes(ElfFile(file)) == (len(vm.stat.code), len(vm.stat.data))


@pytest.mark.parametrize(
    ("build", "what"), [(None, "Toy 9"), ([], "a build with an unknown layout")]
)
def test_an_unknown_version_or_layout_is_said_to_be_so(vm, build, what):
    vm.tell(9)
    vm.recognise(build).result(60)
    message = f"It has no Toy frames: it runs {what}. They need Toy 2."
    assert vm.toy.problem_of(vm.image) == (StackReason.RUNTIME_UNSUPPORTED, message)
    assert not vm.toy.probe._offsets


def test_one_that_never_starts_holds_nothing_up_and_is_tried_again_later(vm, monkeypatch):
    monkeypatch.setattr(adopter, "STARTING_S", 0.05)
    vm.recognise().result(60)
    assert vm.toy.problem_of(vm.image).reason == StackReason.RUNTIME_NOT_READ
    vm.tell(2)
    wait_for(lambda: vm.toy.review(is_sampling=True) or vm.toy.state_of(vm.image))
    wait_for(lambda: vm.toy.problem_of(vm.image) is None)


def test_one_that_ends_before_its_reader_is_loaded_is_said_to_have(vm):
    vm.process.kill()
    vm.process.wait()
    vm.recognise().result(60)
    assert "it ended before the agent had read" in vm.toy.problem_of(vm.image).message


def test_memory_is_never_read_from_a_later_program(vm):
    opened = LiveMemory(vm.key)
    assert opened.number(vm.word) == 0
    vm.tell("exec")
    wait_for(lambda: os.readlink(f"/proc/{vm.process.pid}/exe").endswith("cat"))
    stack = wait_for(lambda: (stat := read_stat(vm.process.pid)).code and stat.start_stack)
    for memory in (opened, LiveMemory(vm.key)):
        with pytest.raises(ReadError):
            memory.number(stack)
    assert LiveMemory(vm.key._replace(start_stack=stack)).number(stack) == 1  # Its argc.


def test_a_loop_in_its_structures_ends(vm):
    vm.tell(vm.word)
    memory, address, reads = LiveMemory(vm.key), vm.word, 0
    wait_for(lambda: LiveMemory(vm.key).number(address))
    with pytest.raises(ReadError, match="too large"):
        while True:
            address, reads = memory.number(address), reads + 1
    assert reads == MAX_READS


@pytest.mark.parametrize("answer", [b"{", b"[]", b'["a", {}, [1e999, 0], [0, 0]]', b"[" * 9999])
def test_a_malformed_answer_of_the_workers_is_no_runtime(answer):
    assert unpack(answer) is None
