"""Reads the memory of a running process, which is untrusted and may change between any two reads.

A read can hang, so it is made only through `reader.Reader`.
"""

import mmap
import os
import struct
from collections.abc import Callable
from functools import cached_property
from typing import Any

from fleetprof_agent.process.files import Descriptor
from fleetprof_agent.process.mappings import open_memory
from fleetprof_agent.process.stat import ProcessKey

MAX_READS, MAX_BYTES = 50_000, 16 << 20
"""For one job, so that a loop in the process's structures ends."""
_ADDRESS_LIMIT = 1 << 56


class ReadError(Exception):
    """The memory is not there, the process has gone, or it holds what makes no sense."""


class ProcessMemory:
    """For one job. Every method raises ReadError."""

    def __init__(self, read_some: Callable[[int, int], bytes]) -> None:
        """`read_some` takes an address and a size, and gives less where memory ends."""
        self._read_some = read_some
        self._reads_left, self._bytes_left = MAX_READS, MAX_BYTES

    def read(self, address: int, size: int) -> bytes:
        data = self.read_up_to(address, size)
        if len(data) < size:
            raise ReadError(f"there are no {size} bytes at {address:#x}")
        return data

    def read_up_to(self, address: int, most: int) -> bytes:
        self._reads_left -= 1
        self._bytes_left -= max(most, 0)
        if self._reads_left < 0 or self._bytes_left < 0:
            raise ReadError("its structures are too large")
        if most < 0 or not 0 <= address < _ADDRESS_LIMIT:
            raise ReadError(f"there are no {most} bytes at {address:#x}")
        return self._read_some(address, most)

    def unpack(self, layout: struct.Struct, address: int) -> tuple[Any, ...]:
        return layout.unpack(self.read(address, layout.size))

    def number(self, address: int, size: int = 8, *, signed: bool = False) -> int:
        return int.from_bytes(self.read(address, size), "little", signed=signed)

    def c_string(self, address: int, most: int = 256) -> bytes:
        text, end, _ = self.read_up_to(address, most + 1).partition(b"\0")
        if not end:
            raise ReadError(f"there is no string at {address:#x}")
        return text


class LiveMemory(ProcessMemory):
    """It never reads a later owner of the PID, nor a later program."""

    def __init__(self, key: ProcessKey) -> None:
        super().__init__(self._pread)
        self._key = key

    def read_into(self, buffer: mmap.mmap, address: int) -> int:
        """For what must stay out of the agent's heap. Returns how much there was."""
        try:
            return os.preadv(self._file.fd, [buffer], address % _ADDRESS_LIMIT)
        except OSError:
            return 0

    def close(self) -> None:
        vars(self).pop("_file", None)

    @cached_property
    def _file(self) -> Descriptor:
        if file := open_memory(self._key):
            return file
        raise ReadError("the process has gone, or may not be read")

    def _pread(self, address: int, size: int) -> bytes:
        try:
            return os.pread(self._file.fd, size, address)
        except OSError:
            return b""
