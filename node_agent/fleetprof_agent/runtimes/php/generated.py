"""Finds a process's generated code: the buffer of opcache's JIT compiler, and PCRE's patterns.

No symbol leads to the buffer in a stripped build. It is known by a stub near its start, which
every compiler has there in every mode: the one that saves all registers on leaving a trace.
"""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.binaries import ANONYMOUS
from fleetprof_agent.process.mappings import Mapping, ProcessImage
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.php.builds import Range

# Opcache asks for huge pages first, and may be told to use System V's shared memory.
_WITHOUT_FILE = (ANONYMOUS, b"/anon_hugepage", b"/SYSV")
_STUBS_BYTES, _MAX_TRIED = 4096, 32
_MAX_FAMILIES, _LEAST_USUAL_BYTES = 256, 4 << 20
_MAX_RANGE_BYTES = (1 << 32) - 1
# sub $bytes, %rsp; the first register's store, by DynASM or from 8.4 by IR; and after the call,
# add $bytes, %rsp; test %eax, %eax
_EXIT_STUB = re.compile(
    rb"\x48\x81\xec..\0\0((?:\x4c\x89\x7c\x24|\x48\x89\x04\x24).{150,400}?\x48)\x81\xc4(..)\0\0\x85\xc0",
    re.DOTALL,
)


class JitBuffer(NamedTuple):
    code: Range = (0, 0)
    exit: Range = (0, 0)
    """The part of the stub in which it has the registers on the stack."""
    exit_frame_bytes: int = 0


def is_generated(mapping: Mapping) -> bool:
    return mapping.binary.raw_path.startswith(_WITHOUT_FILE) and not mapping.start >> 63


class JitBuffers:
    """Remembers each family's, since a worker may have gone before it is read, or be compiling."""

    def __init__(self) -> None:
        self._by_family: dict[int, JitBuffer] = {}

    def of(self, memory: ProcessMemory, image: ProcessImage) -> JitBuffer | None:
        # Only processes that are related by fork have all their files at the same addresses.
        family = hash(tuple(each.start for each in image.mappings if not is_generated(each)))
        try:
            buffer = _find_buffer(memory, image)
        except ReadError:
            return self._by_family.get(family) or _by_size(image)
        if buffer:
            if len(self._by_family) >= _MAX_FAMILIES:
                self._by_family.clear()
            self._by_family[family] = buffer
        return self._by_family.get(family)


def _by_size(image: ProcessImage) -> JitBuffer | None:
    """Enough to finish most of the kept stacks of a process that has gone."""
    spans = ((each.start, each.end) for each in image.mappings if is_generated(each))
    large = (it for it in spans if _LEAST_USUAL_BYTES <= it[1] - it[0] <= _MAX_RANGE_BYTES)
    return next(map(JitBuffer, large), None)


def _find_buffer(memory: ProcessMemory, image: ProcessImage) -> JitBuffer | None:
    largest_first = sorted(filter(is_generated, image.mappings), key=lambda it: it.start - it.end)
    for start, end, *_ in islice(largest_first, _MAX_TRIED):
        if stub := _EXIT_STUB.search(memory.read(start, _STUBS_BYTES)):
            saving = (start + stub.start(1), start + stub.end(1))
            code = (start, min(end, start + _MAX_RANGE_BYTES))
            return JitBuffer(code, saving, int.from_bytes(stub[2], "little"))
    return None


def ranges_of(image: ProcessImage, buffer: JitBuffer | None) -> list[Range]:
    """The buffer counts even if the image lacks it: it is not executable while it is written to."""
    ranges = [buffer.code] if buffer else []
    ranges += (each for each in _spans(image) if each not in ranges)
    return ranges[: shared.MAX_CODE_RANGES]


def _spans(image: ProcessImage) -> Iterator[Range]:
    """PCRE takes many small chunks. One range covers all that have no file's code between them."""
    for is_own, neighbours in groupby(image.mappings, is_generated):
        start = end = 0
        for mapping in neighbours if is_own else ():
            if mapping.end - start > _MAX_RANGE_BYTES or not end:
                if end:
                    yield start, end
                start = mapping.start
            end = min(mapping.end, start + _MAX_RANGE_BYTES)
        if end:
            yield start, end
