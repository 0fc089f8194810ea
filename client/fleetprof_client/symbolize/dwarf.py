"""Source lines and inlined calls, from DWARF. Only the units that a profile touches are parsed."""

import posixpath
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

from elftools.dwarf.descriptions import describe_form_class
from elftools.elf.elffile import ELFFile

from fleetprof.symbols.demangling import demangle

_SCOPES = ("DW_TAG_namespace", "DW_TAG_class_type", "DW_TAG_structure_type", "DW_TAG_module")
_BLOCKS = ("DW_TAG_inlined_subroutine", "DW_TAG_lexical_block", "DW_TAG_try_block")
_MAX_REFERENCES = 8

Range = tuple[int, int]


class Place(NamedTuple):
    """`inlined` is the function's name, and empty for the one that has the symbol."""

    inlined: str
    file: str
    line: int


class Dwarf:
    """pyelftools raises whatever it runs into in a damaged file."""

    def __init__(self, stream: BinaryIO) -> None:
        self._info: Any = ELFFile(stream).get_dwarf_info(
            relocate_dwarf_sections=False, follow_links=False
        )
        self._units: dict[int, _Unit] = {}

    def places(self, address: int) -> list[Place]:
        """Innermost first. Empty where nothing is known of the address."""
        offset = _holding(self._unit_ranges, address)
        if offset is None:
            return []
        if offset not in self._units:
            self._units[offset] = _Unit(self._info, self._info.get_CU_at(offset))
        return self._units[offset].places(address)

    @cached_property
    def _unit_ranges(self) -> list[tuple[int, int, Any]]:
        listed = self._info.get_aranges()
        ranges = [
            (each.begin_addr, each.begin_addr + each.length, each.info_offset)
            for each in (listed.entries if listed else ())
        ]
        # Clang and Go leave their units out of that list.
        known = {offset for _, _, offset in ranges}
        for unit in self._info.iter_CUs():
            if unit.cu_offset not in known:
                ranges += [(*each, unit.cu_offset) for each in _ranges(unit.get_top_DIE())]
        return sorted(each for each in ranges if each[0])


class _Unit:
    def __init__(self, info: Any, unit: Any) -> None:
        self._top = unit.get_top_DIE()
        self._program = info.line_program_for_CU(unit)
        self._lines = sorted(self._line_ranges())
        functions = ((*each, die) for die in _functions(self._top) for each in _ranges(die))
        self._functions = sorted(functions, key=lambda each: each[:2])

    def places(self, address: int) -> list[Place]:
        found = _holding(self._lines, address)
        if found is None:
            return []
        file, line = found
        places = []
        for call in reversed(list(_inlined_at(_holding(self._functions, address), address))):
            places.append(Place(_name(call), self._path(file), line))
            file, line = _value(call, "DW_AT_call_file", -1), _value(call, "DW_AT_call_line", 0)
        return [*places, Place("", self._path(file), line)]

    def _line_ranges(self) -> Iterator[tuple[int, int, tuple[int, int]]]:
        last = None
        for entry in self._program.get_entries() if self._program else ():
            if state := entry.state:
                if last and last.address < state.address:
                    yield last.address, state.address, (last.file, last.line)
                last = None if state.end_sequence else state

    def _path(self, number: int) -> str:
        header = self._program.header
        folders = [_text(folder) for folder in header.include_directory]
        if header.version < 5:
            number, folders = number - 1, ["", *folders]
        if not 0 <= number < len(header.file_entry):
            return ""
        entry = header.file_entry[number]
        base = _text(_value(self._top, "DW_AT_comp_dir", b""))
        # The first folder is that of the compilation itself.
        folder = folders[entry.dir_index] if entry.dir_index else ""
        return posixpath.normpath(posixpath.join(base, folder, _text(entry.name)))


def _holding(ranges: list[tuple[int, int, Any]], address: int) -> Any:
    index = bisect_right(ranges, address, key=lambda each: each[0]) - 1
    return ranges[index][2] if index >= 0 and address < ranges[index][1] else None


def _functions(scope: Any) -> Iterator[Any]:
    for die in scope.iter_children():
        if die.tag == "DW_TAG_subprogram":
            yield die
        elif die.tag in _SCOPES:
            yield from _functions(die)


def _inlined_at(scope: Any, address: int) -> Iterator[Any]:
    """Outermost first."""
    for die in scope.iter_children() if scope else ():
        if die.tag in _BLOCKS and any(start <= address < end for start, end in _ranges(die)):
            if die.tag == "DW_TAG_inlined_subroutine":
                yield die
            yield from _inlined_at(die, address)
            return


def _ranges(die: Any) -> list[Range]:
    low, high = die.attributes.get("DW_AT_low_pc"), die.attributes.get("DW_AT_high_pc")
    if low and high:
        is_length = describe_form_class(high.form) == "constant"
        return [(low.value, high.value + low.value * is_length)]
    if "DW_AT_ranges" not in die.attributes:
        return []
    base, ranges = _value(die.cu.get_top_DIE(), "DW_AT_low_pc", 0), []
    lists = die.dwarfinfo.range_lists()
    for entry in lists.get_range_list_at_offset(die.attributes["DW_AT_ranges"].value, die.cu):
        if hasattr(entry, "base_address"):
            base = entry.base_address
        else:
            shift = 0 if entry.is_absolute else base
            ranges.append((entry.begin_offset + shift, entry.end_offset + shift))
    return ranges


def _name(die: Any) -> str:
    plain = ""
    for _ in range(_MAX_REFERENCES):
        symbol = _text(_value(die, "DW_AT_linkage_name", b""))
        if (readable := demangle(symbol)) != symbol:
            return readable
        plain = plain or _text(_value(die, "DW_AT_name", b""))
        link = next(
            (
                key
                for key in ("DW_AT_abstract_origin", "DW_AT_specification")
                if key in die.attributes
            ),
            None,
        )
        # dwz moves what packages share into another file.
        if link is None or die.attributes[link].form.endswith(("_alt", "_sup4", "_sup8")):
            break
        die = die.get_DIE_from_attribute(link)
    return plain or "[inlined]"


def _value(die: Any, name: str, default: Any) -> Any:
    attribute = die.attributes.get(name)
    return default if attribute is None else attribute.value


def _text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else ""
