"""The readers on a real Node.js that sleeps, whose memory is then damaged."""

import contextlib
import io
import os
import random
import re
from concurrent.futures import Future
from typing import NamedTuple
from unittest.mock import Mock

import pytest

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.adoption import UnsupportedError
from fleetprof_agent.runtimes.v8.builds import Build
from fleetprof_agent.runtimes.v8.codes import UNREAD
from fleetprof_agent.runtimes.v8.functions import Functions, UnfinishedError
from fleetprof_agent.runtimes.v8.heap import Heap
from fleetprof_agent.runtimes.v8.inspection import inspect
from fleetprof_agent.runtimes.v8.namer import Namer
from fleetprof_agent.runtimes.v8.runtime import State
from fleetprof_agent.worker.disk import DiskCache
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.elf_symbols import Symbols
from tests.support import not_emulated
from tests.support.engine import counts_of, names, spec
from tests.support.nodes import VERSIONS, Program
from tests.support.unwinding import SampledNode
from tests.support.workloads import Workloads
from tools import host
from tools.languages import find_node
from tools.shops import builds

pytestmark = [pytest.mark.root, not_emulated.TOO_LONG]


class Record(NamedTuple):
    kind: int
    object: int
    serial: int


def inspected(stream):
    elf = ElfFile(stream)
    return inspect(elf, Symbols(elf))


@pytest.fixture(scope="module", params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def machine(version):
    return builds.Build("node", version).machine


@pytest.fixture(scope="module")
def build(machine):
    with machine.open("rb") as stream:
        return Build(inspected(stream))


class Sleeper:
    """`records` are what the kernel would send for its frames."""

    def __init__(self, program, build, exits):
        self.build, layout = build, build.layout
        self.fd = os.open(f"/proc/{program.pid}/mem", os.O_RDWR)
        exits.callback(os.close, self.fd)
        heap = self.heap()
        self.functions = [program.printed("shared_info", at) for at in range(3)]
        interpreted, baseline, _ = self.functions
        bytecode, self.code = program.printed("bytecode", 0), program.printed("code", 2)
        serial_of = Functions(build)._serial_of
        serials = [serial_of(heap, heap.fields(it, 72, heap.types.shared)) for it in self.functions]
        deopt_serial = heap.word(heap.word(self.code, layout.code_data), layout.deopt_serial)
        self.records = [
            Record(shared.V8_INTERPRETED, interpreted, serials[0]),
            Record(shared.V8_BASELINE, baseline, serials[1]),
            Record(shared.V8_OPTIMIZED, self.code, deopt_serial),
            Record(shared.V8_BYTECODE, bytecode, heap.word(bytecode, shared.V8_ARRAY_LENGTH)),
        ]

    def read(self, address, size):
        try:
            return os.pread(self.fd, size, address)
        except OSError:
            return b""

    def heap(self, read=None):
        return Heap(ProcessMemory(read or self.read), self.build.types)

    def names(self, record, read=None):
        """Of whatever any place in its code is said to be in."""
        functions = Functions(self.build)
        while True:
            with contextlib.suppress(UnfinishedError):
                code = functions.read(self.heap(read), *record)
                break
        functions.index_scripts(self.heap(read))
        found = {each.name for position in range(0, 600, 3) for each in code.frames(position)}
        return found - {"[javascript]"}


def start(workloads, exits, version):
    return Program(workloads, exits, "asleep", find_node(version), "asleep.js")


@pytest.fixture(scope="module")
def sleeper(version, build):
    with Workloads() as workloads, contextlib.ExitStack() as exits:
        yield Sleeper(start(workloads, exits, version), build, exits)


def test_each_kind_of_record_is_read(sleeper):
    found = [sleeper.names(record) for record in sleeper.records]
    assert found[:3] == [{"interpreted"}, {"baseline"}, {"optimized", "inlined"}]
    assert found[3] <= {"interpreted"}


@pytest.mark.parametrize("kind", range(4))
def test_an_object_with_another_serial_number_gets_no_name(sleeper, kind):
    record = sleeper.records[kind]
    with pytest.raises(ReadError):
        sleeper.names(record._replace(serial=record.serial + (1 << 32)))


def test_a_function_whose_script_has_left_the_isolates_list_gets_no_name(sleeper):
    record = sleeper.records[0]
    script = sleeper.heap().word(record.object, sleeper.build.layout.shared_script)
    weak, cleared = ((script | 2).to_bytes(8, "little"), (3).to_bytes(8, "little"))
    with pytest.raises(ReadError, match="collected"):
        sleeper.names(record, lambda *span: sleeper.read(*span).replace(weak, cleared))


@pytest.mark.parametrize("rounds", [100, pytest.param(5000, marks=pytest.mark.slow)])
def test_damage_anywhere_gives_a_read_error_or_frames(sleeper, rounds):
    """One word of those that are read is damaged, as it would be in the process."""
    outcomes = set()
    for record in sleeper.records[:3]:
        spans = []
        sleeper.names(record, lambda *span, spans=spans: spans.append(span) or sleeper.read(*span))
        # Most reads only search the roots.
        spans = [*spans[:30], *spans[-60:]]
        for seed in range(rounds):
            choice = random.Random(seed)
            address, size = choice.choice(spans)
            at = address + choice.randrange(max(size, 1)) & ~7
            pointers = [each - each % 8 + 1 for each, _ in spans]
            words = (
                0,
                2**64 - 1,
                0x7FFFFFFF << 32,
                choice.getrandbits(64),
                choice.choice(pointers),
            )
            word = choice.choice(words).to_bytes(8, "little")

            def read(address, size, at=at, word=word):
                data = bytearray(sleeper.read(address, size))
                for index in range(max(at, address), min(at + 8, address + len(data))):
                    data[index - address] = word[index - at]
                return bytes(data)

            try:
                outcomes.add(bool(sleeper.names(record, read)))
            except ReadError:
                outcomes.add(None)
    assert outcomes == {True, None}


def test_a_record_that_failed_during_a_collection_is_read_before_naming(sleeper):
    """Injected fault: nothing can be read until the stacks are about to be named."""
    reads = [lambda *_: b""]

    def read(_, job):
        done = Future()
        done.set_result(job(ProcessMemory(reads[-1])))
        return done

    namer = Namer(Mock(read=read, state_of=lambda _: State(sleeper.build, "node", salt=1)))
    namer.add_record(99, bytes(shared.v8_record(7, *sleeper.records[0])))
    assert namer.frames(None, [(99, 0)]) == [[UNREAD]]
    reads.append(sleeper.read)
    namer.prepare(Mock(pid=7), Mock())
    assert [(it.name, it.line) for (it,) in namer.frames(None, [(99, 0)])] == [("interpreted", 5)]


@pytest.mark.bpf
@pytest.mark.shares
def test_the_kernel_walks_on_past_damaged_objects(version, build):
    with SampledNode(disk_cache=DiskCache(host.cache_folder() / "tables")) as node:
        program = start(node.workloads, node, version)
        sleeper = Sleeper(program, build, node)
        os.pwrite(sleeper.fd, b"\xff" * 64, sleeper.functions[1] - 1)
        os.pwrite(sleeper.fd, b"\xff" * 64, sleeper.code - 1)
        policy = spec(depth=512, cgroups=[program.cgroup], more={"profiles": ["OffCPU"]})
        node.engine.apply(asleep=policy)

        def paths():
            stacks = counts_of(node.engine.blocks["asleep"])
            return [" ".join(names(it)) for it in stacks if "interpreted" in names(it)]

        for path in node.engine.wait(paths, "the sleeping thread"):
            # Without its code, a frame still has its function.
            assert re.search(
                r"interpreted \[javascript\] optimized <module asleep.js> .* _start$", path
            )


def changed(machine, symbol, value):
    content = io.BytesIO(machine.read_bytes())
    elf = ElfFile(content)
    address = Symbols(elf).exported(symbol).address
    (segment,) = (
        each
        for each in elf.segments
        if each.p_type == "PT_LOAD" and 0 <= address - each.p_vaddr < each.p_filesz
    )
    content.seek(address - segment.p_vaddr + segment.p_offset)
    content.write(value.to_bytes(4, "little"))
    return content


@pytest.mark.parametrize(
    ("symbol", "value", "message"),
    [
        (b"_ZN2v88internal7Version6minor_E", 77, r"^V8 \d+\.77$"),
        (b"v8dbg_TaggedSize", 4, r"^a build of V8 \d+\.\d+ with an unknown layout$"),
    ],
)
def test_an_unknown_version_or_layout_is_refused_by_name(machine, symbol, value, message):
    with pytest.raises(UnsupportedError, match=message):
        Build(inspected(changed(machine, symbol, value)))


@pytest.mark.slow
def test_builtins_have_the_names_and_places_of_their_symbols(machine, build):
    listed = re.findall(r"(\w+) [tT] (Builtins_\w+)", host.run(["nm", machine]).stdout)
    ours = {name: build.builtin_at(int(at, 16) - build.builtins_start) for at, name in listed}
    assert all(name in (symbol, None) for symbol, name in ours.items())
    assert sum(map(bool, ours.values())) > 1400
