"""The image of each process that stacks come from, read again when its mappings have changed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import ProcessImage, read_process
from fleetprof_agent.process.stat import ProcessKey, read_stat
from fleetprof_agent.runtimes.registry import RuntimeTable

MAX_PROCESSES = 4096
_MAX_FUTILE_READS = 3

Follow = Callable[[Any, ProcessImage, int, int], None]
"""Takes a stack's header, its process's image, when that was announced, and the stack's leaf."""


class _Process(NamedTuple):
    image: ProcessImage | None
    announced_ns: int
    futile_reads: int


class Processes:
    """Lives as long as one table of stacks. `follow` hears of each stack unwound by table."""

    def __init__(self, binaries: BinaryCache, follow: Follow, runtimes: RuntimeTable) -> None:
        self._binaries, self._follow, self._runtimes = binaries, follow, runtimes
        self._processes: dict[tuple[int, int, int], _Process] = {}
        self.bytes = 0

    @property
    def is_full(self) -> bool:
        return len(self._processes) > MAX_PROCESSES

    def image_for(
        self, header: Any, leaf: int, uids_in: Callable[[int], Sequence[str]]
    ) -> ProcessImage | None:
        """For a new stack that has user frames."""
        image = self._image(header, leaf, uids_in)
        if image and header.flags & shared.STACK_BY_TABLES:
            known = self._processes[header.pid, header.start_ns, header.exec_count]
            self._follow(header, image, known.announced_ns, leaf)
        return image

    def _image(
        self, header: Any, leaf: int, uids_in: Callable[[int], Sequence[str]]
    ) -> ProcessImage | None:
        key = (header.pid, header.start_ns, header.exec_count)
        known = self._processes.get(key)
        previous, futile_reads = known.image if known else None, 0
        if known and header.announced_ns <= known.announced_ns:
            # The kernel is slow to announce a process that keeps mapping code, so an address
            # that must be code and isn't in the image is a reason to look again too.
            futile_reads = known.futile_reads
            if (previous and previous.covers(leaf)) or futile_reads >= _MAX_FUTILE_READS:
                return previous
        image = read_process(header.pid, self._binaries, previous)
        process = ProcessKey(*key, header.start_stack)
        # Without BTF nothing tells whether the PID has been reused, or through an exec.
        if image is None or (header.start_ns and not process.matches(read_stat(header.pid))):
            image = previous
        else:
            self.bytes += image.size_bytes
            image.owner.cgroup_id = header.cgroup_id
            image.owner.add(uids_in(header.policies))
            self._runtimes.note_process(header, image)
        futile_reads += not (image and image.covers(leaf))
        announced_ns = max(header.announced_ns, known.announced_ns if known else 0)
        self._processes[key] = _Process(image, announced_ns, futile_reads)
        return image
