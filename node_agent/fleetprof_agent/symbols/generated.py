"""What the symbolizer asks about code that has no file. The runtimes answer."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from fleetprof.profiles.model import Frame
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.worker.pending import Pending


class Sampled(NamedTuple):
    """When a stack's samples were taken, by the monotonic clock: such code comes and goes."""

    since_ns: int = 0
    until_ns: int = 0
    is_exact: bool = False
    """Whether one of them was taken at `since_ns` itself."""


class CodeNames(NamedTuple):
    frame_at: Callable[[int], Frame | None]
    entries: frozenset[Frame] = frozenset()
    """Where the runtime's own stacks begin. One that reaches any of them is whole."""


class GeneratedCode:
    """For the thread that names stacks. Nothing here may wait."""

    def has_compiler(self, image: ProcessImage) -> bool:
        """Whether the process is known to generate code, though none may have been seen yet."""
        return False

    def is_reserved(self, image: ProcessImage, address: int) -> bool:
        """Whether a runtime keeps this place for its code, which may be newer than the image."""
        return False

    def request_names(self, images: Collection[ProcessImage], pending: Pending) -> None:
        """These processes have generated code on their stacks. Adds what to wait for."""

    def names_of(self, image: ProcessImage, sampled: Sampled) -> CodeNames | None:
        """For the code that the process had then."""
        return None

    def why_unnamed(self, image: ProcessImage, policy: str) -> Problem | None:
        return None
