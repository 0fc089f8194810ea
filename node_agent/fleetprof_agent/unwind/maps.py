"""The table unwinder's maps. Tables and pages of mappings take memory only while they exist."""

import contextlib
from collections.abc import Callable
from ctypes import c_char, c_uint64, sizeof

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import NO_PREALLOC, VARIABLE_SIZE, Map, MapType

MAX_FILES = 4096
MAX_TABLES = 2048
MAX_PAGES = 4096
MAX_VERSIONS = 8192

BYTES_PER_PAGE = 2048 + 96
"""With the trie's nodes, as the kernel's allocator rounds them."""
_BYTES_PER_TABLE = 512


class UnwindMaps:
    def __init__(self, add: Callable[[Map], Map]) -> None:
        self.pages = add(new_pages())
        self.files = add(Map("files", MapType.HASH, MAX_FILES, shared.mapped_file, c_uint64))
        with contextlib.closing(new_table(1)) as template:
            self.tables = add(Map("tables", MapType.HASH_OF_MAPS, MAX_TABLES, inner=template))
        versions = (MAX_VERSIONS, shared.known_version, shared.version_key)
        self.versions = add(Map("versions", MapType.HASH, *versions))
        add(Map("listing", MapType.PERCPU_ARRAY, 1, shared.listing))
        add(Map("row_cache", MapType.ARRAY, shared.CACHED_ROWS, shared.cached_row))


def new_pages() -> Map:
    page, key = (c_char * sizeof(each) for each in (shared.mapping_page, shared.page_key))
    return Map("pages", MapType.LPM_TRIE, MAX_PAGES, page, key, flags=NO_PREALLOC)


def new_table(rows: int) -> Map:
    return Map("table", MapType.ARRAY, rows, c_uint64, flags=VARIABLE_SIZE)


def table_bytes(rows: int) -> int:
    return rows * sizeof(c_uint64) + _BYTES_PER_TABLE
