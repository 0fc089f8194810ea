"""What a language runtime does for the agent. It overrides only what applies to it.

1. It *recognises* a process, in `note_process`. `inspections.py` has the worker read its files.
2. Its BPF code, bpf/runtimes/NAME.c, reads the frames. If they are on the native stack, it is given
   the process's offsets and the ranges of code that it owns, with `probe.add`, and the native
   walker hands over at each frame in those. If they are in the heap, it finds them by itself.
3. It *names* the frames that come back, each two words of its own choosing, in a `FrameNamer`.

One that leaves unwinding to the native walker only names addresses, as `GeneratedCode` has it.
Frames are named from words alone, so it makes no difference who walked the stack, or when.
All that comes from a process is untrusted, and a wrong name is worse than none.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from fleetprof.profiles.model import Frame
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.runtimes.probe import MapShape, Probe
from fleetprof_agent.symbols.generated import GeneratedCode
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler


class RawFrames(NamedTuple):
    """One runtime's frames in one stack, leaf first."""

    places: Sequence[int]
    """The index of the native frame that each runs in: past the last, if the walk ended first."""
    words: Sequence[tuple[int, int]]


class Placement(NamedTuple):
    """Where a runtime's frames go among the native ones."""

    runs: dict[int, list[Frame]]
    """By the index of the native frame that they replace. Past the last, they follow it."""
    end: int | None = None
    """Native frames from this one on are left out."""
    marker: Frame | None = None
    """TRUNCATED or INCOMPLETE, if the runtime's own frames end early."""
    is_final: bool = True
    """False while something may still come that places them better."""


class FrameNamer(ABC):
    """Lives as long as one table of stacks. One thread adds records, and another names.

    An image is None if its process ended before its mappings were read.
    """

    def add_record(self, record_id: int, payload: bytes, /) -> int:
        """Takes what its BPF code sent with `send_runtime_record`. Returns the memory taken."""
        return 0

    def prepare(self, image: ProcessImage, pending: Pending, /) -> None:
        """Stacks of this process have its frames. Adds what to wait for before naming them."""
        return

    @abstractmethod
    def frames(
        self, image: ProcessImage | None, words: Sequence[tuple[int, int]]
    ) -> Iterable[list[Frame]]:
        """For each pair of words, leaf first: several where calls were inlined, none to hide it."""

    def is_final(self, words: Sequence[tuple[int, int]]) -> bool:
        """False while something may still come that names them better."""
        return True

    def place(
        self, image: ProcessImage | None, native: Sequence[Frame], is_whole: bool, raw: RawFrames
    ) -> Placement:
        """`is_whole` says whether the native frames reach the thread's entry point.

        Frames placed past the last native one follow it, as suits an interpreter's own chain. A
        runtime that unwinds its frames itself must drop those: they lie beyond the policy's depth.
        """
        runs: dict[int, list[Frame]] = {}
        for place, frames in zip(raw.places, self.frames(image, raw.words), strict=True):
            runs.setdefault(place, []).extend(frames)
        return Placement(runs)


class Runtime(GeneratedCode):
    """One for the node. Making it must cost little, since the node may never run it."""

    MAPS: ClassVar[Sequence[MapShape]] = ()
    """Those of its BPF file, if it has one. The first is by process."""
    IS_IN_HEAP: ClassVar[bool] = False
    """Its frames can be read only at the tick, so its BPF code is loaded before the first."""
    LAYOUTS: ClassVar[Sequence[Any]] = ()
    """If it is: the structs among which its BPF code picks. They go into the second map."""

    def __init__(self, scheduler: JobScheduler, probe: Probe) -> None:
        self.scheduler, self.probe = scheduler, probe

    def note_process(self, key: ProcessKey, image: ProcessImage) -> None:
        """A sampled process is new, or has mapped more code. Sampling waits for this, so it may
        read no file but those in /proc. It keeps what it learns in `image.runtime_state[self]`.
        """

    def new_namer(self) -> FrameNamer | None:
        return None

    def problem_of(self, image: ProcessImage) -> Problem | None:
        """Why a process that it recognises has only native frames."""
        return None

    def review(self, is_sampling: bool) -> None:
        """Called now and then, to forget what is gone and try again what failed."""
