"""A blocked thread's frames are those of the JVM's own stack trace, until its memory is damaged."""

import copy
import os
import platform
import random
import re

import pytest

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.adoption import NotReadyError, UnsupportedError
from fleetprof_agent.runtimes.hotspot.jvm import Jvm
from fleetprof_agent.runtimes.hotspot.layout import TYPES
from fleetprof_agent.runtimes.hotspot.namer import UNREAD
from fleetprof_agent.runtimes.hotspot.structs import Structs
from tests.support import not_emulated
from tests.support.jvm import held, versions
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.waiting import wait_for

pytestmark = [
    not_emulated.TOO_LONG,
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}Java"),
]

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
FLAGS = ("-XX:-TieredCompilation", "-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8")
READING_ITS_INPUT = "0 0x0 "


@pytest.fixture(scope="module", params=versions("default"))
def java(request, tmp_path_factory):
    with held(request.param, "Asleep", tmp_path_factory.mktemp("asleep"), *FLAGS) as running:
        call = running.main_thread / "syscall"
        wait_for(lambda: call.read_text().startswith(READING_ITS_INPUT))
        running.hold()
        yield running


@pytest.fixture(scope="module")
def walk(java):
    return java.walk()


def own(frames):
    return [(f.name, f.file, f.line) for f in frames if f.name.startswith("Asleep.")]


def names(frames):
    return [frame.name for frame in frames]


def with_changes(java, changes):
    """Its memory, with other bytes at some addresses."""

    def read_some(address, size):
        data = bytearray(java.read_some(address, size))
        for at, new in changes.items():
            for place, byte in enumerate(new, at - address):
                if 0 <= place < len(data):
                    data[place] = byte
        return bytes(data)

    return ProcessMemory(read_some)


def reads_of(java, job):
    reads = []
    job(ProcessMemory(lambda *read: reads.append(read) or java.read_some(*read)))
    return [(address, size) for address, size in reads if size]


def damage(choose, reads):
    """A few small numbers, large ones, flipped bits and pointers to the wrong thing."""
    changes = {}
    for address, size in choose.choices(reads, k=choose.randint(1, 4)):
        words = (0, (1 << 64) - 1, choose.getrandbits(choose.choice((3, 16, 64))))
        word = choose.choice((*words, choose.choice(reads)[0])).to_bytes(8, "little")
        width = choose.choice((1, 2, 4, 8))
        changes[address + choose.randrange(min(size, 4096)) // width * width] = word[:width]
    return changes


def record_of(walk, kind):
    return [each for each in walk.records.values() if each.kind == kind][-1]


def test_frames_are_those_of_the_jvms_own_trace(java, walk):
    trace = re.findall(r"(Asleep\.[^(]+?)(?:\$\d+)?\((\w+\.java):(\d+)\)", java.said)
    assert len(trace) == 7
    assert own(walk.frames) == [(name, file, int(line)) for name, file, line in trace]
    assert walk.stack.reached_null and UNREAD not in walk.frames
    assert names(walk.frames)[0] == "java.io.FileInputStream.readBytes"
    assert "Asleep$$Lambda.getAsInt" in names(walk.frames)


def test_that_stack_has_inlined_frames_and_a_deoptimized_one(walk):
    assert len(walk.frames) > len(walk.stack.runtime_words) // 3
    compiled = [each for each in walk.records.values() if each.kind == shared.HOTSPOT_AT_CALL]
    assert any(each.address not in walk.stack.user for each in compiled)


@pytest.mark.parametrize("change", ["freed", "recompiled"])
def test_code_that_has_been_replaced_is_not_named(java, walk, change):
    blob, layout = record_of(walk, shared.HOTSPOT_AT_CALL).blob, java.jvm.blobs
    changes = {
        "freed": {blob - layout.block_bytes + layout.used: b"\0"},
        "recompiled": {blob + layout.compile_id.offset + 3: b"\1"},
    }
    frames = java.name(walk.stack, walk.records, with_changes(java, changes[change]))
    assert frames.count(UNREAD) == 1 and set(frames) - {UNREAD} < set(walk.frames)


def test_a_method_whose_memory_has_gone_to_another_is_not_named(java, walk):
    main, *_, other = reversed(
        [each for each in walk.records.values() if each.kind == shared.HOTSPOT_INTERPRETED]
    )
    name_index = java.jvm.methods.name_index.offset
    changes = {
        main.const_method + at: java.read_some(other.const_method + at, size)
        for at, size in ((name_index, 2), (java.jvm.methods.pool.offset, 8))
    }
    frames = java.name(walk.stack, walk.records, with_changes(java, changes))
    assert names(frames) == [
        "[java]" if name == "Asleep.main" else name for name in names(walk.frames)
    ]


def test_an_unknown_version_is_refused_by_name(java):
    structs = Structs(java.memory, java.symbols, TYPES)
    release = java.memory.number(structs["Abstract_VM_Version::_s_vm_release"])
    changes = {structs["Abstract_VM_Version::_vm_major_version"]: b"\x63", release: b"99.0.1\0"}
    with pytest.raises(UnsupportedError, match=r"^(Java|HotSpot) 99\.0\.1$"):
        Jvm(with_changes(java, changes), java.symbols)


def test_an_unknown_layout_is_refused_with_what_it_lacks(java):
    reads = reads_of(java, lambda memory: Jvm(memory, java.symbols))
    texts = [at for at, _ in reads if java.read_some(at, 12) == b"_compile_id\0"]
    with pytest.raises(UnsupportedError, match=r"of (Java|HotSpot) \d.* no nmethod::_compile_id"):
        Jvm(with_changes(java, dict.fromkeys(texts, b"X")), java.symbols)


def test_another_make_of_jvm_is_refused(java):
    with pytest.raises(UnsupportedError, match="other than HotSpot"):
        Jvm(java.memory, {})


def test_a_jvm_that_is_starting_is_tried_again(java):
    threads = Structs(java.memory, java.symbols, TYPES)["Threads::_number_of_threads"]
    with pytest.raises(NotReadyError):
        Jvm(with_changes(java, {threads: b"\1\0\0\0"}), java.symbols)


def test_damaged_tables_raise_only_what_the_adoption_expects(java):
    reads, choose = reads_of(java, lambda memory: Jvm(memory, java.symbols)), random.Random(1)
    # Nearly all reads are of names. These are the others.
    reads = [read for read in reads if read[1] != 257]
    refused = 0
    for _ in range(ROUNDS // 2):
        try:
            Jvm(with_changes(java, damage(choose, reads)), java.symbols)
        except (ReadError, KeyError):
            refused += 1
    assert refused


def test_damaged_methods_and_scopes_cost_only_names(java, walk):
    reads = reads_of(java, lambda memory: java.name(walk.stack, walk.records, memory))
    choose, unnamed = random.Random(1), 0
    for _ in range(3 * ROUNDS):
        frames = java.name(walk.stack, walk.records, with_changes(java, damage(choose, reads)))
        assert all(frame.name.isprintable() and len(frame.name) < 600 for frame in frames)
        unnamed += UNREAD in frames
    assert unnamed > ROUNDS


def test_a_walk_of_damaged_memory_ends(java, walk):
    read, reads = java.case.read, []
    damaged = copy.copy(java)
    damaged.case = case = copy.copy(java.case)
    case.read = lambda *each: reads.append(each) or read(*each)
    assert damaged.walk().frames == walk.frames
    reads, choose, stopped = [each for each in reads if each[1]], random.Random(1), 0
    for _ in range(ROUNDS):
        memory = with_changes(java, damage(choose, reads))
        case.read = lambda at, size, memory=memory: _all_or_none(memory, at, size)
        stack = damaged.walk().stack
        assert len(stack.user) <= shared.MAX_USER_FRAMES
        stopped += not stack.reached_null
    assert stopped


def _all_or_none(memory, address, size):
    try:
        return memory.read(address, size)
    except ReadError:
        return None
