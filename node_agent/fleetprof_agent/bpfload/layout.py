"""The constants and structs of each *_shared.h in bpf/, read from there to be defined only once.

Such a header keeps to integer #defines, and to structs of u16, u32, u64, char, earlier structs and
arrays of these, with no implicit padding.
"""

import ctypes
import re
import struct
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

BPF_FOLDER = Path(__file__).parent.parent / "bpf"

_FIELD = re.compile(r"(?:struct )?(\w+) (\w+)(?:\[(\w+)\])?")
_TYPES = {
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "char": ctypes.c_char,
}


def _text_of(headers: Iterable[Path], seen: set[Path]) -> Iterator[str]:
    """Each comes after those that it includes."""
    for header in headers:
        if header not in seen:
            seen.add(header)
            text = header.read_text(encoding="utf-8")
            included = re.findall(r'#include "(.+)"', text)
            yield from _text_of([BPF_FOLDER / name for name in included], seen)
            yield text


def _parse(source: str) -> SimpleNamespace:
    source = re.sub(r"/\*.*?\*/", "", source, flags=re.DOTALL)
    names: dict[str, Any] = dict(_TYPES)
    names.update((name, int(value)) for name, value in re.findall(r"#define (\w+) (\d+)", source))
    for struct_name, body in re.findall(r"struct (\w+) \{(.*?)\};", source, flags=re.DOTALL):
        fields = []
        for declaration in body.split(";")[:-1]:
            match = _FIELD.fullmatch(declaration.strip())
            if match is None:
                raise ValueError(f"cannot read {declaration.strip()!r} in struct {struct_name}")
            kind, name, length = match.groups()
            count = names[length] if length in names else int(length or 0)
            fields.append((name, names[kind] * count if count else names[kind]))
        names[struct_name] = type(struct_name, (ctypes.Structure,), {"_fields_": fields})
    return SimpleNamespace(**names)


def layout_of(structure: Any) -> struct.Struct:
    """For a flat struct. It reads several times faster than ctypes does."""
    codes = {ctypes.c_uint16: "H", ctypes.c_uint32: "I", ctypes.c_uint64: "Q"}
    kinds = (kind for _, kind in structure._fields_)
    return struct.Struct("".join(codes.get(kind, f"{ctypes.sizeof(kind)}s") for kind in kinds))


def unpacker(structure: Any) -> Callable[[bytes], Any]:
    """Reads a flat struct from the start of some bytes, into a named tuple."""
    unpack = layout_of(structure).unpack_from
    row: Any = namedtuple("row", [name for name, _ in structure._fields_])  # type: ignore[misc]
    return lambda data: tuple.__new__(row, unpack(data))


shared = _parse("".join(_text_of(sorted(BPF_FOLDER.glob("*/*_shared.h")), set())))
