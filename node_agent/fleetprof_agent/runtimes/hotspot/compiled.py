"""Tells which methods run at an address in a compiled one: itself, and those that were inlined.

The compiler describes each call and each safepoint by a chain of scopes, from the innermost method
outwards. Any other address is given the next description that the code comes to.
"""

import re
import struct
from bisect import bisect_left
from typing import Any

from fleetprof.profiles.model import Frame
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.hotspot.jvm import Jvm
from fleetprof_agent.runtimes.hotspot.methods import MethodReader
from fleetprof_agent.runtimes.hotspot.streams import MAX_NUMBER_BYTES, Stream

_MAX_DESCRIPTIONS_BYTES = 1 << 20
_MAX_INLINED = 128
_FAR = 1 << 32
# test %eax, (memory)
_POLL = re.compile(rb"\x41?\x85[\x00-\x07\x45]")
_INT = struct.Struct("<i")


class Nmethod:
    """For one job. Raises ReadError, as when its memory has gone to another."""

    def __init__(self, memory: ProcessMemory, jvm: Jvm, methods: MethodReader, record: Any) -> None:
        self._memory, self._layout, self._methods = memory, jvm.blobs, methods
        self._skips_zero = jvm.methods.skips_zero
        self._record = record
        header, layout, blob = self._read_header(), self._layout, record.blob
        self._code, self._scopes = layout.code.of(blob, header), layout.scopes.of(blob, header)
        self._metadata = layout.metadata.of(blob, header)
        start = layout.descriptions.of(blob, header)
        size = layout.descriptions_end.of(blob, header) - start
        if size > _MAX_DESCRIPTIONS_BYTES:
            raise ReadError("a compiled method is too large")
        self._descriptions = memory.read(start, size) if size else b""

    def frames(self) -> list[Frame]:
        """Innermost first."""
        frames = self._find_frames()
        if not frames:
            is_entry = self._record.jump_from == self._record.address
            frames = [self._methods.read(self._record.method)[0].frame_at(0 if is_entry else None)]
        self._read_header()
        return frames

    def _read_header(self) -> bytes:
        layout, record = self._layout, self._record
        start = layout.block_bytes
        block = self._memory.read(record.blob - start, start + layout.nmethod_bytes)
        header = block[start:]
        if (
            block[layout.used : layout.used + 1] != b"\1"
            or layout.compile_id.of(header) != record.compile_id
            or layout.method.of(header) != record.method
        ):
            raise ReadError("a compiled method has been freed")
        return header

    def _find_frames(self) -> list[Frame]:
        """None where nothing is described, as in all of a native method's wrapper."""
        record = self._record
        # A call is described at its return address. To a thread that is there, the call is over.
        index = self._first_from(record.address + (record.kind == shared.HOTSPOT_INTERRUPTED))
        address = self._address_of(index)
        if record.kind == shared.HOTSPOT_AT_CALL:
            if address != record.address and self._descriptions:
                raise ReadError("a compiled method makes no call there")
        elif record.jump_from and not record.address <= address <= record.jump_from:
            return self._frames_after_jump() if record.jump_to else []
        return self._frames_of(index)

    def _frames_after_jump(self) -> list[Frame]:
        """A loop over an int may have no safepoint. What follows it need not be part of its method,
        so it is given only the methods that it has in common with what comes before."""
        record = self._record
        index = self._first_from(record.jump_to + 1)
        address = self._address_of(index)
        is_loop = record.jump_to <= record.address < record.jump_from
        if not is_loop or address <= record.jump_from or self._is_safepoint(address):
            return self._frames_of(index)
        return _in_common(self._frames_of(index - 1), self._frames_of(index))

    def _is_safepoint(self, address: int) -> bool:
        return bool(_POLL.match(self._memory.read_up_to(address, 3)))

    def _first_from(self, address: int) -> int:
        """The index of the first description at or after it."""
        count = len(self._descriptions) // self._layout.description_bytes
        return bisect_left(range(count), address, key=self._address_of)

    def _address_of(self, index: int) -> int:
        return self._code + self._member(index, self._layout.description_pc, _FAR)

    def _member(self, index: int, offset: int, otherwise: int) -> int:
        at = index * self._layout.description_bytes + offset
        if not 0 <= at <= len(self._descriptions) - _INT.size:
            return otherwise
        return int(_INT.unpack_from(self._descriptions, at)[0])

    def _frames_of(self, index: int) -> list[Frame]:
        frames: list[Frame] = []
        scope, method = self._member(index, self._layout.description_scope, 0), self._record.method
        while scope and len(frames) < _MAX_INLINED:
            data = self._memory.read_up_to(self._scopes + scope, 3 * MAX_NUMBER_BYTES)
            stream = Stream(data, self._skips_zero)
            # The last two count from one.
            scope, number, bytecode = stream.unsigned(), stream.unsigned(), stream.unsigned()
            method = self._memory.number(self._metadata + 8 * (number - 1))
            frames.append(self._methods.read(method)[0].frame_at(bytecode - 1))
        if scope or method != self._record.method:
            raise ReadError("a chain of scopes does not end in its own method")
        return frames


def _in_common(first: list[Frame], second: list[Frame]) -> list[Frame]:
    """The outer frames of both. Where they part within one method, that has no line."""
    common: list[Frame] = []
    for one, other in zip(reversed(first), reversed(second), strict=False):
        if one.name == other.name:
            common.insert(0, one if one == other else one._replace(line=0))
        if one != other:
            break
    return common
