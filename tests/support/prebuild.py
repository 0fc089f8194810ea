"""Builds ahead: on the host, what most tests need; in the guest, the table of its kernel."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fleetprof_agent.symbols.kallsyms import KALLSYMS
from fleetprof_agent.worker.jobs import UnusableError
from tests.support.emulation import file_key, kernel_key, prebuild_table
from tools.kernels import prebuilt

_WORKLOADS = [("shapes",), ("frameless", "-O2", "-fomit-frame-pointer")]
_PROGRAMS = ("sh", "setpriv", "/usr/bin/python3")
_MAPS_OF_THE_SNAKE = "import asyncio, ctypes, hashlib; print(open('/proc/self/maps').read())"


def _for_a_full_run(folder):
    """The largest programs that the other tests run, made here just as they make them."""
    from benchmarks.programs import compile_c
    from tests.support import pythons
    from tools.pythons import SUPPORTED

    for python in (pythons.DEBIANS, *map(pythons.python, (*SUPPORTED, *pythons.UNSUPPORTED))):
        maps = subprocess.check_output([python, "-c", _MAPS_OF_THE_SNAKE], text=True)
        yield from re.findall(r" r-xp .* (/.*)", maps)
    yield pythons.stripped(pythons.python("3.12"), "app")
    yield pythons.embedding("3.13")[-1]
    # ldd does not list it, and under emulation its table takes more CPU time than a job may have.
    yield from Path("/lib").glob("ld-musl-*")
    builds = [("gcc", "-static", f"-O{n}") for n in (1, 2)]
    for n, (compiler, *flags) in enumerate([*builds, ("musl-gcc",), ("musl-gcc", "-static")]):
        yield compile_c("frameless.c", folder / str(n), *flags, compiler=compiler)


def prebuild_on_the_host(more=()):
    from fleetprof_agent.runtimes.cpython.builds import INSPECTION
    from fleetprof_agent.symbols.entry_points import ENTRIES
    from fleetprof_agent.symbols.loader import SYMBOLS
    from fleetprof_agent.unwind.job import UNWIND_TABLE
    from tests.support.workloads import built
    from tools import host

    programs = [*(built(*each) for each in _WORKLOADS), *filter(None, map(shutil.which, _PROGRAMS))]
    programs += more
    libraries = re.findall(r"(/\S+) \(0x", host.run(["ldd", *programs], check=False).stdout)
    for path in set(map(os.path.realpath, programs + libraries)):
        for kind in (SYMBOLS, ENTRIES, UNWIND_TABLE, INSPECTION):
            key = file_key(kind.function, path)
            if prebuilt.read(key) is None:
                with contextlib.suppress(UnusableError):
                    prebuild_table(kind.function, path, key)


if __name__ == "__main__":
    if sys.argv[1:] == ["kernel"]:
        prebuild_table("fleetprof_agent.symbols.kallsyms:kernel_table", KALLSYMS, kernel_key())
    elif sys.argv[1:] == ["full"]:
        with tempfile.TemporaryDirectory() as scratch:
            prebuild_on_the_host(_for_a_full_run(Path(scratch)))
    else:
        prebuild_on_the_host()
