"""What needs no process. The tables are written out from the formats in V8's source."""

import random

import pytest

from fleetprof.profiles.model import Frame
from fleetprof_agent.runtimes.v8.anonymous import name_by_context
from fleetprof_agent.runtimes.v8.codes import JAVASCRIPT, UNREAD
from fleetprof_agent.runtimes.v8.maglev import Points
from fleetprof_agent.runtimes.v8.modules import MODULE, name_modules
from fleetprof_agent.runtimes.v8.positions import NOWHERE, BaselineOffsets, Positions
from fleetprof_agent.runtimes.v8.scripts import line_ends
from fleetprof_agent.runtimes.v8.spaces import Space, ranges_over

MB = 1 << 20
# The first three of a function that Node.js 24 compiled. The second repeats the first.
TRANSLATIONS = bytes.fromhex(
    "0e000404 0106020003 260428032805260625252525 010e000201 2608260a280526062527 01"
    "0e250404 3d"
    "0e2a0202 011a020003 311d0026082e2805"
)


@pytest.mark.parametrize(
    ("before", "name"),
    [
        ("\nModule.prototype._compile = function", "Module._compile"),
        ("}\nModule._extensions['.js'] = function ", "Module._extensions..js"),
        ("; this.handler = ", "handler"),
        ("items.map(", "<callback of map in a.js>"),
        ("app.get('/orders', async function ", "<callback of get in a.js>"),
        ("setTimeout(\n  ", "<callback of setTimeout in a.js>"),
        ("return (", "<anonymous a.js>"),
        ("return(function", "<anonymous a.js>"),
        ("f(1); [", "<anonymous a.js>"),
        ("a.b == ", "<anonymous a.js>"),
        ("", "<anonymous a.js>"),
    ],
)
def test_a_function_without_a_name_is_called_by_what_precedes_it(before, name):
    assert name_by_context(before, "a.js") == name


def test_lines_end_as_the_language_says():
    assert line_ends(b"a\nb\r\nc\rd", 1) == [2, 5, 7]
    assert line_ends("\u010a\r\u2028\n\u2800 \u2029".encode("utf-16-le"), 2) == [2, 3, 4, 7]


@pytest.mark.parametrize(("steps", "has_flags"), [((2, 9), False), ((5, 16), True)])
def test_positions_hold_until_the_next(steps, has_flags):
    """Offset 0 is at character 40, and offset 4 at 35."""
    positions = Positions(bytes([steps[0], 0xA4, 0x01, steps[1], 19]), has_flags)
    assert [positions.at(at).offset for at in (0, 3, 4, 99)] == [40, 40, 35, 35]
    assert positions.at(-1) == NOWHERE


def test_baseline_code_leads_to_bytecodes_of_any_width():
    sizes = [bytes([1, 1, 2]), bytes([1, 1, 3]), bytes([1, 1, 5])]
    offsets = BaselineOffsets(bytes([10, 5, 5, 5]), bytes([2, 0, 0, 2, 0, 0, 2, 0]), sizes)
    assert [offsets.bytecode_at(at) for at in (9, 10, 14, 15, 20, 25)] == [-1, 0, 0, 2, 6, -1]


def test_a_translation_may_repeat_an_earlier_one():
    points = Points(TRANSLATIONS, {10: 0, 20: 37, 30: 42})
    assert points.at(10) == points.at(20) == [(1, 3), (0, 7)]
    assert points.at(30) == [(1, 13)] and points.at(25) == []


def test_any_bytes_are_decoded_to_something():
    for seed in range(300):
        choice = random.Random(seed)
        data = bytes(choice.choices((*range(48), 0x80, 0xFF), k=choice.randrange(200)))
        assert Positions(data, bool(seed % 2)).at(50).offset >= -1
        assert -1 <= BaselineOffsets(data, data, [data] * 3).bytecode_at(50) < max(len(data), 1)
        assert len(Points(b"\x0e" + data, {1: 0}).at(1)) <= len(data)


@pytest.mark.parametrize(("arguments", "expected"), [(6, MODULE), (2, UNREAD)])
def test_only_what_the_loader_calls_as_a_module_is_one(arguments, expected):
    loader = Frame("Module._compile", JAVASCRIPT, file="node:internal/modules/cjs/loader")
    named = [[UNREAD], [UNREAD], [loader]]
    name_modules(named, [6, arguments, 0])
    assert named == [[UNREAD], [expected], [loader]]


def test_the_nearest_spaces_share_a_range():
    spaces = [Space(at * MB, (at + 512) * MB, 0) for at in (0, 600, 2000, 90_000)]
    assert ranges_over(spaces, 3) == [
        (0, 1112 * MB),
        (2000 * MB, 2512 * MB),
        (90_000 * MB, 90_512 * MB),
    ]
