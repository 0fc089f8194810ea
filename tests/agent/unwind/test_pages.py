"""However a process's mappings lie, the longest prefix leads to a page that has the right one."""

import struct
from ctypes import sizeof

from hypothesis import given
from hypothesis import strategies as st

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.unwind.pages import PageEntry, pages_of

PAGE_NUMBERS = st.one_of(st.integers(1, 1 << 35), st.integers(1 << 34, (1 << 34) + 300))


def mappings_for(pages, address):
    matches = {}
    for key, page in pages.items():
        bits = int.from_bytes(key[:4], "little") - 160
        if int.from_bytes(key[-8:], "big") >> 64 - bits == address >> 64 - bits:
            matches[bits] = page
    return list(struct.iter_unpack("4Q", matches[max(matches)][8:]))


@given(st.sets(PAGE_NUMBERS, max_size=40), st.integers(0, 300))
def test_each_mapping_is_found_from_both_its_ends(scattered, in_a_row):
    bounds = sorted(4096 * each for each in {*scattered, *range(1 << 34, (1 << 34) + in_a_row)})
    spans = [PageEntry(a, b - a, 0, 9) for a, b in zip(bounds[::2], bounds[1::2], strict=False)]
    pages = pages_of(ProcessKey(7, 1, 2, 3), 5, spans)

    assert {len(page) for page in pages.values()} == {sizeof(shared.mapping_page)}
    assert mappings_for(pages, 1 << 62)
    for span in spans:
        for address in (span.start, span.start + span.length - 1):
            listed = mappings_for(pages, address)
            assert listed == sorted(listed)
            assert span in listed
