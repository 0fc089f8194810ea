"""The worker's jobs on an ELF file: what is native to ELF, and what each runtime can add to it."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO, Protocol

from fleetprof_agent.process.symbol_table import Function, pack
from fleetprof_agent.runtimes import modules_named
from fleetprof_agent.symbols.elf import read_symbols
from fleetprof_agent.unwind import entries, table
from fleetprof_agent.unwind.frame_sections import eh_frame_ranges
from fleetprof_agent.unwind.rows import Span
from fleetprof_agent.worker.elf_file import ElfFile


class BinaryReader(Protocol):
    """A runtime's `binary.py`. Each gives nothing for another's file, or raises UnusableError."""

    def functions(self, elf: ElfFile) -> Iterable[Function]:
        """By file offset. Asked only of a file that has no .symtab."""

    def unwind_spans(self, elf: ElfFile) -> Iterable[Span]:
        """They take the place of .debug_frame, and of rules inferred from the code."""


# Now, since a job can import nothing.
_READERS: list[BinaryReader] = [module for _, module in modules_named("binary")]


def functions(elf: ElfFile) -> Iterator[Function]:
    return (function for reader in _READERS for function in reader.functions(elf))


def unwind_spans(elf: ElfFile) -> Iterator[Span]:
    return (span for reader in _READERS for span in reader.unwind_spans(elf))


def symbol_table(stream: BinaryIO) -> bytes:
    found, build_id, metadata = read_symbols(stream, functions, eh_frame_ranges)
    return pack(found, build_id, metadata.pack())


def unwind_table(stream: BinaryIO) -> bytes:
    return table.job_result(stream, unwind_spans)


def entry_ranges(stream: BinaryIO) -> bytes:
    return entries.job_result(stream, unwind_spans)
