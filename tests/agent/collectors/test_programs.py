"""Compiling once, and what is said when the kernel refuses."""

import contextlib
import os
import struct

import pytest

from fleetprof_agent.bpfload import compiler, linker
from fleetprof_agent.collectors.maps import Maps
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.worker.disk import DiskCache

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


def test_bcc_runs_again_only_for_an_entry_that_is_damaged_or_not_ours(tmp_path, monkeypatch):
    monkeypatch.delenv(compiler.CACHE_VARIABLE, raising=False)
    disk = DiskCache(tmp_path / "cache")

    def compile_it():
        return compiler.compiled("oncpu.c", linker.HOST_CONSTANTS, disk)

    first, second = compile_it(), compile_it()
    assert first.cpu_ns > 0 == second.cpu_ns and first.programs == second.programs

    (entry,) = disk.path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9] + b"00000000}")
    assert compile_it().cpu_ns > 0
    os.chmod(disk.path, 0o777)
    assert compile_it().cpu_ns > 0


def test_a_refusal_quotes_the_verifier(monkeypatch):
    read_r5_and_exit = struct.pack("<BBhi", 0xBF, 0x50, 0, 0) + struct.pack("<BBhi", 0x95, 0, 0, 0)
    monkeypatch.setattr(linker, "compiled", lambda *_: compiler.Compiled({"bad": read_r5_and_exit}))
    with contextlib.closing(Maps()) as maps, pytest.raises(ProblemError) as refusal:
        linker.load_programs("oncpu.c", ["bad"], maps.named_in_programs, None)
    assert refusal.value.problem.reason == "ProgramRefused"
    assert "R5 !read_ok" in refusal.value.problem.message
