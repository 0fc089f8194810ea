"""Real interpreters, and what tests ask of the stacks of tests/workloads/snake.py."""

import functools
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest

from fleetprof.errors import FleetprofError
from fleetprof.profiles.model import FrameKind
from tests.support.engine import counts_of
from tests.support.workloads import SOURCES
from tools.pythons import find_python

SNAKE = SOURCES / "snake.py"
DEBIANS = Path("/usr/bin/python3")
UNSUPPORTED = {"3.9": "CPython 3.9.", "3.15": "CPython 3.15.", "3.13t": "a free-threaded build"}
"""With what the status says that each is."""


def python(version):
    try:
        return find_python(version)
    except FleetprofError as error:
        pytest.skip(str(error))


def libpython(version):
    return python(version).parents[1] / "lib" / f"libpython{version}.so.1.0"


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="fleetprof-pythons-")


@functools.cache
def stripped(path, name):
    copy = Path(tempfile.mkdtemp(dir=_folder().name), name)
    subprocess.run(["strip", "-o", copy, path], check=True)
    return copy


def at_home(version, program):
    """The command for a program that is not where its standard library is."""
    return ["env", f"PYTHONHOME={python(version).parents[1]}", program]


def embedding(version):
    """The command for a program that is linked with a stripped libpython."""
    library = stripped(libpython(version), libpython(version).name)
    program, source = library.with_name("server"), SOURCES / "embedded_python.c"
    subprocess.run(
        ["gcc", "-o", program, source, library, f"-Wl,-rpath,{library.parent}"], check=True
    )
    return at_home(version, program)


@functools.cache
def line_of(comment):
    lines = SNAKE.read_text().splitlines()
    return next(at for at, line in enumerate(lines, 1) if line.endswith(f"  # {comment}"))


def python_frames(stack):
    return [frame for frame in stack.frames if frame.kind is FrameKind.PYTHON]


def functions(stack):
    """Without the qualifiers, which 3.10 does not have."""
    return [frame.name.rpartition(".")[2] for frame in python_frames(stack)]


def where(counts, condition):
    return Counter({stack: count for stack, count in counts.items() if condition(stack)})


def share(counts, condition):
    return where(counts, condition).total() / counts.total()


def gather(engine, policy, samples):
    """That many samples at least, all taken after this call."""
    since_ns = time.time_ns()

    def counts():
        return counts_of(engine.profiles[policy], since_ns)

    engine.wait(lambda: counts().total() >= samples, f"{samples} samples")
    return counts()


def wait_for_preparation(engine):
    scheduler = engine._engine._profiler.kernel.sampler.scheduler
    engine.wait(lambda: scheduler.is_idle, "the worker")
