"""What the symbolizer asks about code that has no file. The runtimes answer."""

from collections.abc import Collection

from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.worker.pending import Pending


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

    def names_serial(self, image: ProcessImage) -> int:
        """The latest of `held_paths.serials` whenever `name_at` may answer anew. Zero for none."""
        return 0

    def name_at(self, image: ProcessImage, address: int) -> str | None:
        return None

    def why_unnamed(self, image: ProcessImage, policy: str) -> Problem | None:
        return None
