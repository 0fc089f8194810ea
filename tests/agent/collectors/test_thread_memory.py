"""Copying a sleeping thread's memory, and living with reads that hang."""

import mmap
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from fleetprof_agent.collectors.offcpu.thread_memory import SleepingThread
from fleetprof_agent.process import reader as reader_module
from fleetprof_agent.process.memory import ReadError
from fleetprof_agent.process.reader import Reader
from fleetprof_agent.unwind.stops import Stop, StoppedError
from tests.support.waiting import wait_for

HOLDER = """
import ctypes, mmap, sys
pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
pages[:5] = b"hello"
print(ctypes.addressof(ctypes.c_char.from_buffer(pages)), flush=True)
for line in sys.stdin: print(flush=True)
"""


def once_asleep(pid):
    def status():
        text = Path(f"/proc/{pid}/status").read_text()
        return "pipe" in Path(f"/proc/{pid}/wchan").read_text() and "(sleeping)" in text and text

    counts = re.findall(r"ctxt_switches:\t(\d+)", wait_for(status, 60))
    return SleepingThread(pid, pid, sum(map(int, counts)))


def cause_of(read):
    with pytest.raises(StoppedError) as raised:
        read()
    return raised.value.cause


@pytest.mark.root
def test_only_pages_in_memory_are_copied_and_only_while_the_thread_has_not_run():
    argv = [sys.executable, "-S", "-c", HOLDER]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        address, thread = int(holder.stdout.readline()), once_asleep(holder.pid)
        untouched, unmapped, the_kernels = address + mmap.PAGESIZE, 4096, (1 << 64) - 4096
        pages = thread.copy([address, untouched, unmapped, the_kernels, 0])
        assert {at: page[:5] for at, page in pages.items()} == {address: b"hello"}
        os.write(holder.stdin.fileno(), b"\n")
        holder.stdout.readline()
        assert cause_of(lambda: thread.copy([address])) is Stop.THREAD_RAN
    assert cause_of(lambda: thread.copy([address])) is Stop.THREAD_RAN


def test_a_tenant_whose_reads_hang_holds_a_few_threads_and_no_other_tenant(monkeypatch):
    """Injected fault: reads wait until they are released."""
    monkeypatch.setattr(reader_module, "PATIENCE_S", 0.2)
    reader, released, hanging = Reader(), threading.Event(), []

    def hang():
        hanging.append(threading.current_thread())
        released.wait()

    stuck = [reader.submit("slow", pid // 2, hang) for pid in range(20)]
    assert {type(each.exception()) for each in stuck} == {ReadError}
    assert len(hanging) == 4
    monkeypatch.undo()
    assert reader.submit("other", 100, lambda: "read").result() == "read"
    released.set()
    for thread in hanging:
        thread.join()
    assert reader.submit("slow", 0, lambda: "read").result() == "read"
