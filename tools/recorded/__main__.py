"""Records a case: starts a program, stops it in a function, and saves what a tick would read."""

import bisect
import contextlib
import json
import os
import re
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from fleetprof.errors import FleetprofError
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.process.memory import LiveMemory
from fleetprof_agent.process.stat import ProcessKey, read_stat
from fleetprof_agent.runtimes import inspector
from fleetprof_agent.runtimes.adopting import AdoptingRuntime
from fleetprof_agent.runtimes.adoption import Found
from fleetprof_agent.runtimes.recognition import unpack
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.system.host import CLOCK_TICK_NS
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.worker.scheduler import JobScheduler
from tools import host
from tools.entry import run_tool
from tools.languages import find_ruby
from tools.pythons import find_python
from tools.recorded.case import Case, load
from tools.recorded.live import LiveCase, read_code, running
from tools.recorded.replay import Policy, replay

_ATTEMPTS = 40
_RUNNING_S = 0.3
_FEW_ROWS, _ROWS_AROUND = 500, 8
_RED_ZONE_BYTES, _MAX_STACK_BYTES = 128, 1 << 20
_GDB_SETTINGS = ("backtrace past-main on", "debug-file-directory /nonexistent", "auto-load off")


@click.command()
@click.argument("name")
@click.option("--in", "leaf", default=".*", help="A pattern for the function to stop in.")
@click.option("--runtime", "runtimes", multiple=True, help="One that reads this process: cpython.")
@click.option("--cc", default="gcc -O2 -fomit-frame-pointer -pthread", show_default=True)
@click.argument("command", nargs=-1)
def main(name: str, **arguments: Any) -> None:
    """Record tests/recorded/NAME.json.xz from COMMAND, or again as before if there is none.

    A first word that ends in .c is compiled, and one like python:3.12 or ruby:3.4 is fetched. It
    needs gdb and x86-64, but not root. The program runs in / with no environment, since its memory
    is saved.
    """
    if not arguments["command"]:
        arguments = load(name).arguments
    with tempfile.TemporaryDirectory() as folder:
        program, *rest = arguments["command"]
        with running([_program(program, arguments["cc"], Path(folder)), *rest]) as pid:
            case = _record(pid, arguments, Path(folder))
    size = case.save(name)
    (stack,) = replay(case).stacks
    for who, frames in (("gdb", case.backtrace), ("fleetprof", stack.user)):
        click.echo(f"{who}, {len(frames)} frames: {' '.join(map(case.name_of, frames[:20]))}")
    runtime_frames = len(stack.runtime_words) // 3
    click.echo(f"{runtime_frames} frames of runtimes. Saved {size:,} bytes.")


def _program(word: str, cc: str, folder: Path) -> str:
    if word.endswith(".c"):
        host.run([*cc.split(), "-o", folder / "program", host.CHECKOUT / word])
        return str(folder / "program")
    if word.startswith("ruby:"):
        return str(find_ruby(word.removeprefix("ruby:")))
    return str(find_python(word.removeprefix("python:"))) if word.startswith("python:") else word


def _gdb(pid: int, *commands: str) -> str:
    argv = ["gdb", "-nx", "-batch", *(f"-iex=set {each}" for each in _GDB_SETTINGS), f"--pid={pid}"]
    return host.run([*argv, *(f"-ex={each}" for each in commands)]).stdout


def _stop_in(pid: int, leaf: str) -> tuple[list[int], list[tuple[int, str]]]:
    for _ in range(_ATTEMPTS):
        os.kill(pid, signal.SIGCONT)
        time.sleep(_RUNNING_S)
        os.kill(pid, signal.SIGSTOP)
        output = _gdb(pid, f"source {Path(__file__).with_name('in_gdb.py')}")
        if not (found := re.search("^THREADS (.*)", output, re.MULTILINE)):
            raise FleetprofError(f"gdb could not read the program's threads: {output}")
        for registers, frames in json.loads(found[1]):
            if re.fullmatch(leaf, frames[0][1]):
                return registers, frames
    raise FleetprofError(f"the program was never in {leaf} when it was stopped")


def _record(pid: int, arguments: dict[str, Any], folder: Path) -> Case:
    (*registers, thread_pointer), frames = _stop_in(pid, arguments["leaf"])
    stat = read_stat(pid)
    assert stat is not None
    backtrace, names = [pc for pc, _ in frames], {str(pc): name for pc, name in frames}
    case = LiveCase(arguments, registers, thread_pointer, stat.start_stack, backtrace, names)
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as case.process_memory:
        read_code(case, pid, folder)
        key = ProcessKey(pid, stat.start_ticks * CLOCK_TICK_NS, 0, stat.start_stack)
        case.runtimes = {name: _runtime_entry(name, key) for name in arguments["runtimes"]}
        tick = replay(case, [Policy("Auto"), Policy("FramePointer")])
        # All of the stack, so that a runtime can be tried on frames that stop the walk today.
        sp = registers[-2]
        if 0 < stat.start_stack - sp < _MAX_STACK_BYTES:
            case.read(sp - _RED_ZONE_BYTES, stat.start_stack - sp + _RED_ZONE_BYTES)
    words = memoryview(bytes.fromhex("".join(case.memory.values()))).cast("Q")
    addresses = {*backtrace, *tick.stacks[0].user}
    addresses |= {each for each in words for start, end, *_ in case.mappings if start <= each < end}
    for name, file in case.files.items():
        file["rows"] = _rows_near(file["rows"], _offsets_in(case, name, addresses))
    unnamed = [each for each in addresses if str(each) not in names]
    lines = _gdb(pid, *(f"info symbol {each - 1}" for each in unnamed)).splitlines()
    for address, line in zip(unnamed[::-1], lines[-2::-1], strict=False):
        names[str(address)] = "?" if line.startswith("No symbol") else line.split()[0]
    return Case(**{name: getattr(case, name) for name in Case.__annotations__})


def _offsets_in(case: Case, name: str, addresses: set[int]) -> list[int]:
    return [
        address - start + offset
        for start, end, offset, file in case.mappings
        for address in addresses
        if file == name and start <= address < end
    ]


def _rows_near(rows: list[int], offsets: list[int]) -> list[int]:
    if len(rows) <= _FEW_ROWS:
        return rows
    kept = {0}
    for offset in offsets:
        at = bisect.bisect(rows, offset, key=lambda row: row & 0xFFFFFFFF)
        kept.update(range(max(at - _ROWS_AROUND, 0), min(at + _ROWS_AROUND, len(rows))))
    return [rows[at] for at in sorted(kept)]


def _runtime_entry(name: str, key: ProcessKey) -> dict[str, Any]:
    """The runtime's own code adopts the process, as it does in the agent."""
    with contextlib.closing(JobScheduler(BinaryCache())) as scheduler:
        runtime = Runtimes(scheduler, Meter(lambda: (0, 0))).by_name[name]
        if not isinstance(runtime, AdoptingRuntime):
            return {}
        offsets, ranges, *_ = runtime.adopt(LiveMemory(key), _find(name, key.pid))
    return {
        "ranges": ranges,
        "map": runtime.MAPS[0][0],
        "struct": type(offsets).__name__,
        "offsets": {field: getattr(offsets, field) for field, _ in offsets._fields_},
    }


def _find(name: str, pid: int) -> Found:
    image = read_process(pid, BinaryCache())
    assert image is not None
    for binary in (each.binary for each in image.mappings if each.binary.path.startswith("/")):
        with open(binary.path, "rb") as stream:
            file = unpack(inspector.inspect(stream))
        if file and file.runtime == name and (at := image.address_of(binary, file.code_offset)):
            return Found(image, binary, file.build, at - file.code_address)
    raise FleetprofError(f"the runtime {name} did not recognise the program")


if __name__ == "__main__":
    run_tool(main)
