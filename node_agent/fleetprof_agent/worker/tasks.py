"""What waits in the scheduler's queue: a job on a mapped file, or on one to be searched for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

from fleetprof_agent.process.binaries import KERNEL, VDSO, Binary, BinaryCache
from fleetprof_agent.process.files import Descriptor, Identity
from fleetprof_agent.process.mappings import ProcessImage, reopen
from fleetprof_agent.worker.jobs import Arguments, JobKind, Outcome
from fleetprof_agent.worker.messages import Job, Source

Callback = Callable[[Outcome], object]

LARGE_BYTES = 4 << 20
_LEAST_BYTES = 256 << 10
"""A job costs about as much to start as it does to read this much."""
_SOURCES = {KERNEL: Source.KERNEL, VDSO: Source.VDSO}


class Search(NamedTuple):
    """The first regular file among `paths`. Neither a link nor `..` leads out of `folder`.

    With no paths, `folder` is itself the file.
    """

    folder: Descriptor
    device: int
    """What rests for a while if the search hangs: a device, or a negative number for less."""
    paths: tuple[bytes, ...]
    follows_links: bool = False
    owners: tuple[int, ...] = ()
    arguments: Arguments = ()


class Task(ABC):
    identity: Identity | None = None
    """Of the mapped file, whose descriptors stay open while the task is in the queue."""

    def __init__(self, key: Hashable, device: int, kind: JobKind, size: int = 0) -> None:
        self.key, self.device, self.kind = (key, kind), device, kind
        self.size = max(size, _LEAST_BYTES)
        self.is_large = size > LARGE_BYTES
        self.callbacks: dict[Callback, None] = {}
        """In order, and each once."""
        self.policies: frozenset[str] = frozenset()
        """The UIDs of those that need it, and pay for it."""
        self.is_started = False
        self.cpu_ns, self.blocked_s = 0, 0.0

    @abstractmethod
    def job(self) -> tuple[Job, Descriptor | None] | None:
        """The job and its input, if that can still be had."""


class BinaryTask(Task):
    identity: Identity

    def __init__(self, binaries: BinaryCache, identity: Identity, kind: JobKind) -> None:
        super().__init__(identity, identity.device, kind, 0 if kind.reads_little else identity.size)
        self._binaries, self.identity = binaries, identity
        # Weak, so that waiting here doesn't keep a descriptor open after its last process image.
        self._askers = WeakKeyDictionary[Binary, ref[ProcessImage] | None]()

    def join(self, binary: Binary, image: ProcessImage | None) -> None:
        self._askers[binary] = ref(image) if image else self._askers.get(binary)

    def hold(self, binary: Binary, image: ProcessImage | None) -> Descriptor | None:
        if binary.descriptor is None and image and self.identity not in _SOURCES:
            mapping = next((each for each in image.mappings if each.binary is binary), None)
            return reopen(image, mapping, self._binaries) if mapping else None
        return binary.descriptor

    def job(self) -> tuple[Job, Descriptor | None] | None:
        source = _SOURCES.get(self.identity, Source.FILE)
        job = Job(source, self.kind.function, self.kind.max_bytes)
        if source != Source.FILE:
            return job, None
        job = job._replace(size=self.identity.size, modified_ns=self.identity.modified_ns)
        # A copy, since other threads may be joining.
        for candidate in reversed(self._askers.keyrefs()):
            if binary := candidate():
                image = self._askers.get(binary)
                if descriptor := self.hold(binary, image() if image else None):
                    return job, descriptor
        return None


class SearchTask(Task):
    def __init__(self, search: Search, kind: JobKind) -> None:
        # By number, so that remembering a failure doesn't keep the folder open.
        super().__init__((search.folder.fd, *search[1:]), search.device, kind)
        self._search = search

    def job(self) -> tuple[Job, Descriptor | None]:
        folder, _, paths, follows_links, owners, arguments = self._search
        job = Job(Source.SEARCH, self.kind.function, self.kind.max_bytes, arguments)
        return job._replace(paths=paths, follows_links=follows_links, owners=owners), folder
