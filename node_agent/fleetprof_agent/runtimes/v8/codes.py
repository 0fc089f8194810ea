"""What has been read of functions and their code, and the frames that are made of it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.runtimes.v8.maglev import Place, Points
from fleetprof_agent.runtimes.v8.positions import NOWHERE, BaselineOffsets, Position, Positions
from fleetprof_agent.runtimes.v8.scripts import Script

JAVASCRIPT = FrameKind("javascript")
UNREAD = Frame("[javascript]", JAVASCRIPT, "[javascript]")
"""For a function that was collected, or whose process ended, before it could be read."""

# Optimized code ends in slow paths that have no positions, about this far past the last that has.
_LAST_POSITION_BYTES = 48
_MAX_INLINED_DEPTH = 64


class Code(Protocol):
    def frames(self, position: int) -> list[Frame]:
        """Leaf first, for a frame's second word."""


class Function(NamedTuple):
    name: str
    script: Script
    start: int
    """Of its source, in its script."""
    positions: Positions
    bytecode_data: int

    def frame_at(self, offset: int) -> Frame:
        """For a place in its script. Without one, it has its first line."""
        line = self.script.line_at(offset if offset >= 0 else self.start)
        return Frame(self.name, JAVASCRIPT, file=self.script.file, line=line)

    def frame_at_bytecode(self, offset: int) -> Frame:
        return self.frame_at(self.positions.at(offset).offset if offset >= 0 else -1)

    def frames(self, position: int) -> list[Frame]:
        return [self.frame_at_bytecode(position + 1 - self.bytecode_data)]


class Owner(NamedTuple):
    """The function that now has a frame's bytecode. If the frame's own has been collected since the
    sample, it is another, and seldom makes a call just where the frame stood."""

    function: Function

    def frames(self, position: int) -> list[Frame]:
        offset = (position & 0xFFFFFFFF) + 1 - self.function.bytecode_data
        fits = self.function.positions.may_call_at(offset)
        return [self.function.frame_at_bytecode(offset) if fits else UNREAD]


class Baseline(NamedTuple):
    function: Function
    offsets: BaselineOffsets

    def frames(self, position: int) -> list[Frame]:
        offset, is_return = divmod(position, 2)
        return [self.function.frame_at_bytecode(self.offsets.bytecode_at(offset - is_return))]


class Optimized(NamedTuple):
    function: Function
    positions: Positions
    inlined: Sequence[tuple[Function, Position]]
    """Each call that was inlined: of which function, and from where."""
    returns: Mapping[int, int]
    """A frame that is to be deoptimized returns to an exit. By that, where it would have."""

    def frames(self, position: int) -> list[Frame]:
        return [function.frame_at(offset) for function, offset in self.places(position)]

    def places(self, position: int) -> list[tuple[Function, int]]:
        """Leaf first, each with an offset in its script."""
        offset, is_return = divmod(position, 2)
        if is_return:
            offset = self.returns.get(offset, offset) - 1
        is_placed = offset < self.positions.last_offset + _LAST_POSITION_BYTES
        at = self.positions.at(offset) if is_placed else NOWHERE
        places: list[tuple[Function, int]] = []
        while 0 <= at.inlining < len(self.inlined) and len(places) < _MAX_INLINED_DEPTH:
            function, call = self.inlined[at.inlining]
            places.append((function, at.offset))
            at = call
        return [*places, (self.function, at.offset if at.inlining < 0 else -1)]


class Maglev(NamedTuple):
    code: Optimized
    points: Points
    literals: Mapping[int, Function]
    is_for_loop: bool

    def frames(self, position: int) -> list[Frame]:
        offset, is_return = divmod(position, 2)
        if is_return and (exact := self._functions(self.points.at(offset))):
            return [function.frame_at_bytecode(at) for function, at in exact]
        places = self.code.places(position)
        frames = [function.frame_at(at) for function, at in places]
        if not self.is_for_loop:
            return frames
        # Only the outermost function's line is in doubt.
        for near in map(self._functions, self.points.near(offset)):
            if [function for function, _ in near] == [function for function, _ in places]:
                return [*frames[:-1], self.code.function.frame_at_bytecode(near[-1][1])]
        return [*frames[:-1], self.code.function.frame_at(-1)]

    def _functions(self, places: list[Place]) -> list[tuple[Function, int]]:
        """Leaf first. Empty if one is unknown."""
        if len(places) > _MAX_INLINED_DEPTH or any(at not in self.literals for at, _ in places):
            return []
        return [(self.literals[index], at) for index, at in reversed(places)]
