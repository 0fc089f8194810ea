"""bpf/runtimes/thread_keys.h, compiled into programs of each C library, on their own threads."""

import platform
import shutil
import subprocess

import pytest

from fleetprof_agent.bpfload.layout import BPF_FOLDER
from tests.support.workloads import SOURCES


@pytest.mark.parametrize("linking", [[], ["-static"]], ids=["dynamic", "static"])
@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc"])
def test_the_values_of_all_keys_are_found_in_any_thread(tmp_path, compiler, linking):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed; run `make setup`")
    flags = ["-pthread", f"-iquote{BPF_FOLDER}", f"-DFLEETPROF_{platform.machine().upper()}"]
    program = tmp_path / "own_keys"
    subprocess.run([compiler, *flags, *linking, "-o", program, SOURCES / "own_keys.c"], check=True)
    assert subprocess.check_output([program], text=True).split() == ["128", "128"]
