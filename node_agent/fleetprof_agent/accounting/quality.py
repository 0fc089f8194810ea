"""How many of a policy's stacks are whole, how many frames have names, and what is to blame."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetprof.api import agent_pb2
from fleetprof.api.reasons import StackReason
from fleetprof.verdict.quality import MAX_CULPRITS
from fleetprof_agent.system.problems import Problem

_MAX_BLAMES_KEPT = 64
_LEAST_SHARE_BLAMED = 0.01

NO_SYMBOLS = Problem(
    StackReason.NO_SYMBOLS,
    "Some of its functions have no names. Ship it with its symbols or its debug file, or pass "
    "that file to `fleetprof report --symbols`.",
)


class Blame(NamedTuple):
    binary: str
    problem: Problem


@dataclass
class Quality:
    """All in samples; a frame counts once for each sample that has it."""

    samples: int = 0
    truncated: int = 0
    frames: int = 0
    named_frames: int = 0
    stops: Counter[str] = field(default_factory=Counter)
    blames: Counter[Blame] = field(default_factory=Counter)

    @property
    def incomplete(self) -> int:
        return self.stops.total()

    def plus(self, other: "Quality") -> "Quality":
        if not other.samples:
            return self
        blames = (self.blames + other.blames).most_common(_MAX_BLAMES_KEPT)
        return Quality(
            self.samples + other.samples,
            self.truncated + other.truncated,
            self.frames + other.frames,
            self.named_frames + other.named_frames,
            self.stops + other.stops,
            Counter(dict(blames)),
        )

    def message(self) -> agent_pb2.Quality:
        # Every stack has an unnamed function of a stripped libc, which must not hide a worse flaw.
        worst = sorted(
            self.blames.items(), key=lambda each: (each[0].problem == NO_SYMBOLS, -each[1])
        )
        culprits = [
            agent_pb2.Culprit(
                binary=binary.encode(errors="backslashreplace").decode(),
                reason=problem.reason,
                samples=samples,
                message=problem.message.encode(errors="backslashreplace").decode(),
            )
            for (binary, problem), samples in worst
            if samples >= _LEAST_SHARE_BLAMED * self.samples
        ]
        return agent_pb2.Quality(
            samples=self.samples,
            frames=self.frames,
            named_frames=self.named_frames,
            stops=[agent_pb2.Stopped(cause=cause, samples=n) for cause, n in self.stops.items()],
            culprits=culprits[:MAX_CULPRITS],
        )
