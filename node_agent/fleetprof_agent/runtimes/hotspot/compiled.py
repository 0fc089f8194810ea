"""Tells which methods run at an address in a compiled one: itself, and those that were inlined.

The compiler describes each call and each safepoint by a chain of scopes, from the innermost method
outwards. Any other address is given the next description that the code comes to.
"""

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
        record = self._record
        if scope := self._find_scope():
            frames = self._frames_from(scope)
        else:
            is_entry = record.jump_from == record.address
            frames = [self._methods.read(record.method)[0].frame_at(0 if is_entry else None)]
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

    def _find_scope(self) -> int:
        """Zero if there is none. A native method's wrapper has no descriptions at all."""
        record = self._record
        # A call is described at its return address. At that address itself, it is over.
        address, scope = self._next_from(
            record.address + (record.kind == shared.HOTSPOT_INTERRUPTED)
        )
        if record.kind == shared.HOTSPOT_AT_CALL:
            if address != record.address and self._descriptions:
                raise ReadError("a compiled method makes no call there")
        elif record.jump_from and not record.address <= address <= record.jump_from:
            return self._next_from(record.jump_to + 1)[1] if record.jump_to else 0
        return scope

    def _next_from(self, address: int) -> tuple[int, int]:
        """The address and the scope of the first description at or after it."""
        layout = self._layout

        def member(start: int, offset: int) -> int:
            return int(_INT.unpack_from(self._descriptions, start + offset)[0])

        size = layout.description_bytes
        starts = range(0, len(self._descriptions) - size + 1, size)
        index = bisect_left(
            starts, address - self._code, key=lambda start: member(start, layout.description_pc)
        )
        if index == len(starts):
            return 0, 0
        start = starts[index]
        offset = member(start, layout.description_pc)
        return self._code + offset, member(start, layout.description_scope)

    def _frames_from(self, scope: int) -> list[Frame]:
        frames = []
        while scope and len(frames) < _MAX_INLINED:
            data = self._memory.read_up_to(self._scopes + scope, 3 * MAX_NUMBER_BYTES)
            stream = Stream(data, self._skips_zero)
            scope, index, bytecode = stream.unsigned(), stream.unsigned(), stream.unsigned()
            # Both count from one.
            address = self._memory.number(self._metadata + 8 * (index - 1))
            frames.append(self._methods.read(address)[0].frame_at(bytecode - 1))
        if scope or address != self._record.method:
            raise ReadError("a chain of scopes does not end in its own method")
        return frames
