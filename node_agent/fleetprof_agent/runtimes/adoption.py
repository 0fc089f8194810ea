"""What a runtime's `adopt` is given, what it gives back, and how it fails."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fleetprof_agent.process.binaries import Binary
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.memory import ReadError
from fleetprof_agent.unwind.ranges import Range


class NotReadyError(ReadError):
    """The runtime has yet to set up what is needed."""


class UnsupportedError(ReadError):
    """Its message is what the process runs, with the version: "Ruby 2.7"."""


class Found(NamedTuple):
    image: ProcessImage
    binary: Binary
    """The file that holds the runtime."""
    build: Any
    """What its `inspection.py` gave. An error that a malformed one causes is caught."""
    bias: int
    """What turns one of the file's own addresses into the process's."""
    previous: Any = None
    """The `state` of the process's last adoption."""


class Adoption(NamedTuple):
    offsets: Any
    """The struct that BPF looks up."""
    ranges: Sequence[Range] = ()
    """The code that the runtime unwinds."""
    state: Any = None
    """For its namer."""
    is_portable: bool = False
    """`offsets` holds for any process of this program, given the walk's `program_shift`."""
