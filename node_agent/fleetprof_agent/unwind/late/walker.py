"""Runs bpf/unwind/late.c on one kept stack. The program has maps of its own for the sample and the
process's mappings, and shares the tables with the ticks."""

import contextlib
import ctypes
import logging
import mmap
import os
import time
from array import array
from collections.abc import Mapping, Sequence
from ctypes import create_string_buffer
from itertools import chain
from typing import Any, NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import MMAPABLE, Map, MapType, run_program
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.unwind.late.live_pages import Span
from fleetprof_agent.unwind.late.memory import PAGE_BYTES, Pages, SecretMemory
from fleetprof_agent.unwind.late.records import RuntimeRecords, Sink
from fleetprof_agent.unwind.maps import new_pages

_MAX_RUNS = 8
_RUNTIME_FRAMES_AT = shared.MAX_KERNEL_FRAMES + shared.MAX_USER_FRAMES

logger = logging.getLogger(__name__)


class Walk(NamedTuple):
    flags: int
    user: Sequence[int]
    runtime_words: Sequence[int]
    lacked_file: int | None
    """The key of the first file whose table was not in the kernel."""
    missed: set[int]
    """Pages that it would have read."""
    first_frame: int = 0
    """Where it began. It has no runtime frames from before that."""
    has_moved_on: bool = False
    """It has read the memory of a process that runs on."""


class Walker:
    """For one thread. Making it raises OSError or ProblemError."""

    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._mappings: Mapping[bytes, bytes] = {}
        self._copy: SecretMemory | None = None
        with contextlib.ExitStack() as made:

            def add(created: Map) -> Map:
                made.callback(created.close)
                return created

            sample = add(Map("sample", MapType.ARRAY, 1, shared.sample, flags=MMAPABLE))
            kept = add(Map("kept_memory", MapType.ARRAY, 1, shared.kept_memory, flags=MMAPABLE))
            self._pages = add(new_pages())
            self._sample = _view(sample, shared.sample, made)
            self._kept = _view(kept, shared.kept_memory, made)
            self._records = RuntimeRecords(made.enter_context(contextlib.ExitStack()))
            self._maps = (sample, kept, self._pages, *self._records.maps)
            self._edition = programs.edition
            self._fd = programs.load_late(self._maps)
            self._resources = made.pop_all()

    def walk(
        self,
        record: bytes,
        start: Any,
        pages: Pages,
        mappings: Mapping[bytes, bytes],
        sink: Sink | None = None,
        live: list[Span] | None = None,
    ) -> Walk:
        """Takes a RECORD_STACK, a struct kept_stack, and the entries of the trie.

        `live` is memory outside the stack, as it was some time after the sample.
        """
        self._link()
        self._write_mappings(mappings)
        sample, kept = self._sample, self._kept
        sample.header = shared.stack_header.from_buffer_copy(record)
        known = array("Q", record[ctypes.sizeof(sample.header) :])[sample.header.kernel_frames :]
        sample.frames[: start.first_frame] = known[: start.first_frame]
        sample.walk.resumption.frames = start.first_frame
        sample.header.map_set = sample.header.kernel_frames = sample.header.announced_ns = 0
        sample.filtered_at_ns, sample.by_tables = time.monotonic_ns(), start.by_tables
        sample.depth_wanted, sample.may_guess = start.depth_wanted, start.may_guess
        sample.walk.registers, sample.walk.thread_pointer = start.registers, start.thread_pointer
        sample.walk.leaf, sample.walk.has_moved_on = start.leaf, live is not None
        self._show(pages, live or [])
        if sink:
            self._records.prepare(sink)
        for _ in range(_MAX_RUNS):
            run_program(self._fd)
            if not self._records.deliver(sink):
                break
        frames, words = sample.user_frames, sample.runtime_frames * shared.RUNTIME_FRAME_WORDS
        return Walk(
            sample.stop_flags,
            sample.frames[:frames],
            sample.frames[_RUNTIME_FRAMES_AT : _RUNTIME_FRAMES_AT + words],
            sample.walk.lacked_file if sample.walk.lacks_table else None,
            {
                page
                for start, size in map(_fields_of, kept.missed[: kept.missed_count])
                for page in range(start - start % PAGE_BYTES, start + size, PAGE_BYTES)
                if page not in pages
            },
            start.first_frame,
            live is not None,
        )

    def forget(self) -> None:
        """Lets go of all that it has of the last stack."""
        self._copy = None
        ctypes.memset(ctypes.addressof(self._sample), 0, ctypes.sizeof(self._sample))

    def close(self) -> None:
        os.close(self._fd)
        self._resources.close()

    def _link(self) -> None:
        """The node may have got another runtime."""
        if self._edition != (edition := self._programs.edition):
            self._edition = edition
            try:
                fd = self._programs.load_late(self._maps)
            except (OSError, ProblemError) as error:
                logger.warning("late stacks will lack a runtime", extra={"error": error})
                return
            os.close(self._fd)
            self._fd = fd

    def _write_mappings(self, mappings: Mapping[bytes, bytes]) -> None:
        if mappings is not self._mappings:
            for key in self._mappings:
                with contextlib.suppress(FileNotFoundError):
                    self._pages.delete(create_string_buffer(key))
            self._mappings = mappings
            for key, page in mappings.items():
                self._pages.set(create_string_buffer(key), create_string_buffer(page))

    def _show(self, pages: Pages, live: list[Span]) -> None:
        """Lays the pages out in order, since a read may cross from one into the next."""
        if self._copy is None or len(self._copy) < len(pages) * PAGE_BYTES:
            self._copy = SecretMemory(max(len(pages), 1) * PAGE_BYTES)
        copy, spans = self._copy, list[list[int]]()
        copy.seek(0)
        for address in sorted(pages)[: shared.MAX_KEPT_SPANS]:
            if spans and spans[-1][0] + spans[-1][1] == address:
                spans[-1][1] += PAGE_BYTES
            else:
                spans.append([address, PAGE_BYTES, copy.address + copy.tell()])
            copy.write(pages[address])
        shown = sorted([*map(tuple, spans), *live])[: shared.MAX_KEPT_SPANS]
        words = array("Q", chain.from_iterable(shown))
        ctypes.memmove(self._kept.spans, words.buffer_info()[0], 8 * len(words))
        self._kept.span_count, self._kept.missed_count = len(shown), 0


def _view(single: Map, structure: Any, holder: contextlib.ExitStack) -> Any:
    """The kernel's own memory, so what a walk leaves of a stack is not in the heap either."""
    mapped = holder.enter_context(mmap.mmap(single.fd, ctypes.sizeof(structure)))
    # A mapping can't be closed while a buffer is made from it.
    return structure.from_address(ctypes.addressof(structure.from_buffer(mapped)))


def _fields_of(read: Any) -> tuple[int, int]:
    return read.address, read.bytes
