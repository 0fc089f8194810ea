import json
import random
import subprocess
import sys

import pytest

from fleetprof_agent.runtimes.cpython.lines import NO_LINE, Lines
from tests.support.pythons import python
from tools.pythons import SUPPORTED

# Every code object of some large modules, and of a function whose lines leap both ways.
DUMP = r"""
import argparse, asyncio.base_events, json, sys, typing
leaps = "def f(x):\n while x:\n" + "\n" * 70_000 + "  x = [" + "x.y, " * 400 + "\n" * 300 + "x]\n"
sources = [open(m.__file__).read() for m in (argparse, asyncio.base_events, typing)] + [leaps]
codes = [compile(source, "file", "exec") for source in sources]
for code in codes:
    codes += [each for each in code.co_consts if isinstance(each, type(code))]
rows = [(c.co_firstlineno, c.co_linetable.hex(), list(c.co_lines())) for c in codes]
json.dump(rows, sys.stdout)
"""


@pytest.fixture(scope="module", params=SUPPORTED)
def real(request):
    rows = json.loads(subprocess.check_output([python(request.param), "-c", DUMP]))
    minor = int(request.param.partition(".")[2])
    return minor, [(first, bytes.fromhex(table), ranges) for first, table, ranges in rows]


def test_each_instruction_has_the_line_that_cpython_gives_it(real):
    minor, codes = real
    assert len(codes) > 400
    for first_line, table, ranges in codes:
        lines = Lines(minor, first_line, table)
        for start, end, line in ranges:
            assert {lines.at(offset) for offset in range(start, end, 2)} <= {line or NO_LINE}
        assert lines.at(ranges[-1][1]) == NO_LINE


def test_a_table_that_is_cut_short_gives_the_right_line_or_none(real):
    minor, codes = real
    chance = random.Random(minor)
    for first_line, table, ranges in codes:
        lines = Lines(minor, first_line, table[: chance.randrange(len(table) + 1)])
        for start, end, line in ranges:
            assert start == end or lines.at(start) in (line, NO_LINE)


def test_a_function_that_is_setting_up_is_at_its_first_line():
    def with_a_cell(cell):
        return lambda: cell

    code = with_a_cell.__code__
    lines = Lines(sys.version_info.minor, code.co_firstlineno, code.co_linetable)
    assert next(code.co_lines())[2] is None
    assert lines.shown_at(-2) == lines.shown_at(0) == code.co_firstlineno
    assert lines.shown_at(len(code.co_code) - 2) == code.co_firstlineno + 1


@pytest.mark.parametrize("minor", [10, 11])
def test_any_bytes_give_a_line_that_a_profile_can_hold(minor):
    chance = random.Random(minor)
    tables = [bytes([byte]) * 16384 for byte in (0, 0x7F, 0x80, 0xF7, 0xFF)]
    tables += [b"\xf7\x7e\x7f\x7f\x7f\x7f\x3f" * 2000]
    tables += [chance.randbytes(chance.randrange(200)) for _ in range(3000)]
    for table in tables:
        lines = Lines(minor, chance.choice([0, 1, 2**31 - 1, 2**32 - 1]), table)
        for offset in (0, chance.randrange(2000), 2**31 - 1):
            assert 0 <= lines.at(offset) < 2**31
