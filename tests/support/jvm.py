"""A real JVM with one thread held, which the BPF C unwinds as `tools/recorded` runs it."""

import contextlib
import ctypes
import io
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import pytest

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.collectors.stacks import Addresses
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.process.stat import read_stat
from fleetprof_agent.runtimes.hotspot.inspection import inspect
from fleetprof_agent.runtimes.hotspot.jvm import Jvm
from fleetprof_agent.runtimes.hotspot.methods import KnownMethods, Method, MethodReader
from fleetprof_agent.runtimes.hotspot.namer import UNREAD, read_code, unpack_record
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.elf_symbols import Symbols
from tools.languages import SYSTEM
from tools.recorded import live
from tools.recorded.replay import replay
from tools.shops.builds import ALL
from tools.shops.commands import SOURCES, compile_java

_SINGLESTEP, _GETREGS, _SEIZE, _INTERRUPT = 9, 12, 0x4206, 0x4207
_ALL_THREADS = 0x40000000
_IP, _THREAD_POINTER = 16, 21
_HEADER_BYTES = ctypes.sizeof(shared.runtime_record)
_KEEP_APART = ("-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,*.apart*")
_LIBC = ctypes.CDLL(None, use_errno=True)


class Walk(NamedTuple):
    stack: Addresses
    frames: list
    """Those that the runtime names, leaf first."""
    records: dict


class HeldJvm(contextlib.ExitStack):
    """Takes a command that prints a line once it is ready."""

    def __init__(self, argv, machine):
        super().__init__()
        self.process = self.enter_context(subprocess.Popen(argv, stdin=PIPE, stdout=PIPE))
        self.callback(self.process.kill)
        self.said = self.process.stdout.readline().decode()
        pid = self.process.pid
        self.case = live.LiveCase({}, [], 0, read_stat(pid).start_stack, [], {})
        self.case.process_memory = self.enter_context(io.FileIO(f"/proc/{pid}/mem"))
        self.symbols = _symbols(pid, machine)
        self.jvm = Jvm(self.memory, self.symbols)
        self._tid = self._signal = 0

    @property
    def memory(self):
        return ProcessMemory(self.read_some)

    def read_some(self, address, size):
        try:
            return os.pread(self.case.process_memory.fileno(), size, address)
        except OSError:
            return b""

    @property
    def main_thread(self):
        """Its folder in /proc. The first thread only waits for it."""
        return sorted(Path(f"/proc/{self.process.pid}/task").iterdir(), key=_started)[1]

    def hold(self):
        """Stops the thread that runs `main`."""
        self._tid = int(self.main_thread.name)
        with tempfile.TemporaryDirectory() as folder:
            live.read_code(self.case, self.process.pid, Path(folder))
        vm = self.jvm.vm
        self.case.runtimes["hotspot"] = {
            "ranges": [(vm.code_start, vm.code_start + vm.code_bytes)],
            "map": "hotspot_processes",
            "struct": "hotspot_vm",
            "offsets": {name: getattr(vm, name) for name, _ in vm._fields_},
        }
        self._trace(_SEIZE)
        self.callback(os.waitpid, self._tid, _ALL_THREADS)
        self.callback(self.process.kill)
        self._trace(_INTERRUPT)
        self._wait()

    def step(self):
        """Returns the address of the next instruction."""
        self._trace(_SINGLESTEP, self._signal)
        return self._wait()

    def walk(self):
        tick = replay(self.case)
        (stack,) = tick.stacks
        records = {
            shared.runtime_record.from_buffer_copy(each).id: unpack_record(each[_HEADER_BYTES:])
            for each in tick.records
            if each[0] == shared.RECORD_RUNTIME
        }
        return Walk(stack, self.name(stack, records, self.memory), records)

    def name(self, stack, records, memory):
        frames, words = [], stack.runtime_words
        methods = MethodReader(memory, self.jvm.methods, KnownMethods())
        for code_id, bytecode in zip(words[1::3], words[2::3], strict=True):
            code = [UNREAD] * (code_id != shared.HOTSPOT_HIDDEN)
            if code_id in records:
                with contextlib.suppress(ReadError):
                    code = read_code(memory, self.jvm, methods, records[code_id])
            frames += [code.frame_at(bytecode)] if isinstance(code, Method) else code
        return frames

    def _wait(self):
        """The JVM makes use of its faults, so each signal is handed on."""
        stopped_by = os.WSTOPSIG(os.waitpid(self._tid, _ALL_THREADS)[1])
        self._signal = 0 if stopped_by == signal.SIGTRAP else stopped_by
        registers = (ctypes.c_uint64 * 27)()
        self._trace(_GETREGS, ctypes.addressof(registers))
        self.case.registers, self.case.memory = registers[:_THREAD_POINTER], {}
        self.case.thread_pointer = registers[_THREAD_POINTER]
        return registers[_IP]

    def _trace(self, request, data=0):
        assert not _LIBC.ptrace(request, self._tid, None, ctypes.c_void_p(data)), ctypes.get_errno()


def _started(task):
    """Thread ids wrap round."""
    return (int(task.name) - int(task.parts[2])) % (1 << 32)


def _symbols(pid, machine):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    bias = next(int(line.split("-")[0], 16) for line in lines if line.endswith("/libjvm.so"))
    with machine.open("rb") as stream:
        elf = ElfFile(stream)
        return {name: bias + address for name, address in inspect(elf, Symbols(elf)).items()}


def held(build, name, folder, *flags, arguments=()):
    """Runs a program of tests/workloads/java. Methods named `apart...` are never inlined."""
    compile_java(SOURCES / "java" / f"{name}.java", folder)
    flags = (*build.flags, "-Xbatch", *_KEEP_APART, *flags)
    return HeldJvm([build.program, *flags, "-cp", folder, name, *arguments], build.machine)


def versions(*modes, since=8):
    """For `parametrize`. CI has only the system's JVM, in the first mode."""
    builds = [each for each in ALL if each.language == "java" and each.mode in modes]
    return [
        pytest.param(
            each, id=str(each), marks=[pytest.mark.slow] * (each[1:] != (SYSTEM, modes[0]))
        )
        for each in builds
        if (17 if each.version == SYSTEM else int(each.version)) >= since
    ]
