"""HotSpot's compressed numbers, and its tables of lines."""

import pytest

from fleetprof_agent.process.memory import ReadError
from fleetprof_agent.runtimes.hotspot.streams import Stream, line_table


@pytest.mark.parametrize(
    ("number", "data"),
    [
        (1, [1]),
        (191, [191]),
        (192, [192, 0]),
        (255, [255, 0]),
        (256, [192, 1]),
        (12479, [255, 191]),
        (12480, [192, 192, 0]),
        (798911, [255, 255, 191]),
        (0xFFFFFFFF, [255, 252, 252, 252, 252]),
    ],
)
def test_a_number_has_six_more_bits_for_each_high_byte(number, data):
    assert Stream(bytes(data), skips_zero=False).unsigned() == number


@pytest.mark.parametrize(("number", "data"), [(0, [1]), (190, [191]), (191, [192, 1])])
def test_from_java_20_no_byte_is_zero(number, data):
    assert Stream(bytes(data), skips_zero=True).unsigned() == number


def test_lines_have_a_short_form_and_a_long_one_that_can_go_back():
    data = bytes([0xFF, 0, 80, 4 << 3 | 1, 0xFF, 20, 3, 0])
    assert line_table(Stream(data, skips_zero=False)) == [(0, 40), (4, 41), (14, 39)]


def test_a_table_with_no_end_is_refused():
    with pytest.raises(ReadError):
        line_table(Stream(bytes([9, 0xFF, 200]), skips_zero=False))
