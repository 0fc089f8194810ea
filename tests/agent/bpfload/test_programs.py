"""Compiling once, and what is said when the kernel refuses."""

import os
import struct

import pytest

from fleetprof_agent.bpfload import compiler, linker, programs
from fleetprof_agent.bpfload.libbpf import ProgramType
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.worker.disk import DiskCache

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


def test_bcc_runs_again_only_for_an_entry_that_is_damaged_or_not_ours(tmp_path, monkeypatch):
    monkeypatch.delenv(compiler.CACHE_VARIABLE, raising=False)
    disk = DiskCache(tmp_path / "cache")

    def compile_it():
        return compiler.compiled(["collectors/oncpu.c"], programs.HOST_CONSTANTS, disk)

    first, second = compile_it(), compile_it()
    assert first.cpu_ns > 0 == second.cpu_ns and first.functions == second.functions

    (entry,) = disk.path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9] + b"00000000}")
    assert compile_it().cpu_ns > 0
    os.chmod(disk.path, 0o777)
    assert compile_it().cpu_ns > 0


def test_a_refusal_quotes_the_verifier():
    read_r5_and_exit = struct.pack("<BBhi", 0xBF, 0x50, 0, 0) + struct.pack("<BBhi", 0x95, 0, 0, 0)
    with pytest.raises(ProblemError) as refusal:
        linker.load(
            "bad", linker.link("bad", {"bad": read_r5_and_exit}, {}, []), ProgramType.PERF_EVENT
        )
    assert refusal.value.problem.reason == "ProgramRefused"
    assert "R5 !read_ok" in refusal.value.problem.message
