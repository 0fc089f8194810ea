import io
import json
import random
import subprocess
from pathlib import Path

import pytest

from fleetprof_agent.runtimes.cpython.builds import unpack_build
from fleetprof_agent.runtimes.cpython.inspection import inspect
from fleetprof_agent.worker.jobs import UnusableError
from tests.support.pythons import embedding, python, stripped
from tests.support.workloads import built
from tools.pythons import SUPPORTED


def build_of(path):
    with open(path, "rb") as stream:
        content = inspect(stream)
    return content and unpack_build(content)


@pytest.mark.parametrize("version", SUPPORTED)
def test_a_stripped_loop_has_the_parts_that_its_symbols_had(version):
    listed = subprocess.check_output(["nm", "-S", python(version)], text=True).splitlines()
    sizes = [int(line.split()[1], 16) for line in listed if " _PyEval_EvalFrameDefault" in line]
    whole, bare = build_of(python(version)), build_of(stripped(python(version), "python"))
    assert f"3.{whole.minor}" == version
    assert not whole.has_tail_calls
    assert [end - start for start, end in whole.loop] == sizes
    assert bare._replace(loop=()) == whole._replace(loop=())
    # Without a symbol's size, a part runs on through the padding that follows it.
    for (start, end), (bare_start, bare_end) in zip(whole.loop, bare.loop, strict=True):
        assert start == bare_start
        assert end <= bare_end < end + 64


def test_a_program_that_only_calls_python_holds_no_interpreter():
    assert not build_of(embedding("3.12")[-1])
    assert not build_of(built("shapes"))
    assert not build_of(__file__)


@pytest.mark.parametrize(
    ("symbols", "what"),
    [
        ("Py_Version = 0x030c01f0, _Py_NegativeRefcount = 1", "a debug build of CPython 3.12"),
        ("Py_Version = 0x030e00a3", "an alpha or beta of CPython 3.14"),
        ("Py_Version = 0x030e00f0, _PyRuntime = 1", "a build of CPython 3.14 with an unknown"),
        ("Py_Version = 0x040c00f0", "CPython 4.12"),
        ("other = 1", "CPython 3.7 or older"),
    ],
)
def test_a_build_that_cannot_be_read_is_told_by_its_symbols(tmp_path, symbols, what):
    source = f"const long Py_GetVersion = 1, {symbols};".encode()
    subprocess.run(["gcc", "-shared", "-o", tmp_path / "lib", "-xc", "-"], input=source, check=True)
    assert build_of(tmp_path / "lib").unsupported.startswith(what)


def test_a_damaged_binary_gives_a_build_or_a_reason():
    original = Path(stripped(python("3.13"), "python")).read_bytes()
    chance = random.Random(5)
    outcomes = set()
    for _ in range(150):
        damaged = bytearray(original)
        for _ in range(chance.randrange(1, 40)):
            # The file's and segments' headers, the symbols, and the sections' headers.
            at = chance.choice([chance.randrange(800), chance.randrange(1 << 16)])
            damaged[chance.choice([at, -chance.randrange(1, 2400)])] = chance.randrange(256)
        try:
            content = inspect(io.BytesIO(damaged))
            outcomes.add(content and unpack_build(content).minor)
        except UnusableError:
            outcomes.add("unusable")
    assert outcomes >= {13, "unusable"}


@pytest.mark.parametrize(
    "answer",
    [
        "nonsense",
        ["", 99, []],
        ["", 13, [[1]]],
        ["", 13, [[0, float("inf")]]],
    ],
)
def test_the_workers_answer_is_not_trusted(answer):
    assert "unknown layout" in unpack_build(json.dumps(answer).encode()).unsupported
