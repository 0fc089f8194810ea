"""Why an unwind ended before it reached the place where its thread began."""

from enum import StrEnum

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ReadError


class Stop(StrEnum):
    """Where a frame had no row and its frame pointer led nowhere, this is why it had no row."""

    TABLE_NOT_READY = "tableNotReady"
    """The binary's table had not come by the time that the profile had to be written."""
    NO_UNWIND_INFO = "noUnwindInfo"
    """The binary does not describe this code, or could not be read."""
    UNSUPPORTED_RULE = "unsupportedRule"
    """It describes the frame in a way that a row can't hold."""
    UNREADABLE_STACK = "unreadableStack"
    """The caller's frame is not in memory, or not where a stack could have it."""
    NO_TABLE_MEMORY = "noTableMemory"
    """The table does not fit under the node's ceiling on map memory."""
    BROKEN_CHAIN = "brokenChain"
    """Frame pointers were all there was to follow, in JIT code or by the policy's choice."""
    UNCERTAIN_CALLER = "uncertainCaller"
    """The code has no unwind information, and its frame pointer might have skipped a caller."""
    UNKNOWN_CODE = "unknownCode"
    """A return address is in none of the process's code."""
    NO_ROOM_TO_KEEP = "noRoomToKeep"
    """Its table had not come, and the agent's room for stacks that wait for one was full."""
    TOO_DEEP_TO_KEEP = "tooDeepToKeep"
    """Its table had not come, and it goes on beyond the part that was kept until then."""
    THREAD_RAN = "threadRan"
    """The thread was found off the CPU, and ran again before its stack had been copied."""
    MEMORY_NOT_READ = "memoryNotRead"
    """The thread was found asleep, and reading its memory was refused or hung."""

    @property
    def number(self) -> int:
        """As the programs know it."""
        return int(getattr(shared, f"STOP_{self.name}"))


class StoppedError(ReadError):
    def __init__(self, cause: Stop) -> None:
        super().__init__(cause)
        self.cause = cause


def cause_of(error: ReadError) -> Stop:
    return error.cause if isinstance(error, StoppedError) else Stop.MEMORY_NOT_READ


_BY_NUMBER = {stop.number: stop for stop in Stop}


def stop_in(flags: int) -> Stop | None:
    """`flags` is a stack header's."""
    return _BY_NUMBER.get(flags >> shared.STACK_STOP_SHIFT & shared.STACK_STOP_MASK)


def with_stop(flags: int, stop: Stop) -> int:
    shift: int = shared.STACK_STOP_SHIFT
    return flags & ~(int(shared.STACK_STOP_MASK) << shift) | stop.number << shift
