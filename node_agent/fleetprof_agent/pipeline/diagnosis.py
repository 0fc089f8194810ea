"""Why a stack ends early or has frames without names, in words for one policy, with the remedy."""

from fleetprof.api.policy import MAX_STACK_DEPTH
from fleetprof.api.reasons import StackReason
from fleetprof_agent.accounting.quality import NO_SYMBOLS
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.symbols import causes
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.unwind.job import UNWIND_TABLE
from fleetprof_agent.unwind.stops import Stop
from fleetprof_agent.worker.jobs import Outcome

_STOPS = {
    Stop.TABLE_NOT_READY: Problem(
        StackReason.TABLE_NOT_READY,
        "The agent had not read how to unwind it by the time that the profile was written. That "
        "is done once. Profile it again.",
    ),
    Stop.NO_ROOM_TO_KEEP: Problem(
        StackReason.STACK_NOT_KEPT,
        "More stacks were waiting for its unwind table than the agent has room for. The table is "
        "built once, so profile it again.",
    ),
    Stop.TOO_DEEP_TO_KEEP: Problem(
        StackReason.STACK_NOT_KEPT,
        "Stacks that waited for its unwind table went on beyond the part that was kept. The table "
        "is built once, so profile it again.",
    ),
    Stop.THREAD_RAN: Problem(
        StackReason.SLEEPER_NOT_READ,
        "Some threads were blocked before the policy covered them, and ran again before their "
        "stacks had been read. Their later blocks are whole, so profile it for longer.",
    ),
    Stop.MEMORY_NOT_READ: Problem(
        StackReason.SLEEPER_NOT_READ,
        "Some threads were blocked before the policy covered them, and reading their memory was "
        "refused or hung. The agent needs CAP_SYS_PTRACE for it, and tries again.",
    ),
    Stop.NO_UNWIND_INFO: Problem(
        StackReason.NO_UNWIND_INFO,
        "Stacks stop in code that it does not describe. Build it with "
        "-fasynchronous-unwind-tables or -fno-omit-frame-pointer.",
    ),
    Stop.UNSUPPORTED_RULE: Problem(
        StackReason.UNSUPPORTED_RULE,
        "Stacks stop in frames that an unwind table can't express, as in some hand-written "
        "assembly. Only a build without that code helps.",
    ),
    Stop.UNREADABLE_STACK: Problem(
        StackReason.UNREADABLE_STACK,
        "Its callers' frames were not in memory. That comes of swapping, or of coroutines whose "
        "stacks have no marked beginning.",
    ),
    Stop.NO_TABLE_MEMORY: Problem(
        StackReason.NO_TABLE_MEMORY,
        "Its unwind table does not fit. Raise the agent's --max-map-memory.",
    ),
    Stop.BROKEN_CHAIN: Problem(
        StackReason.NO_FRAME_POINTERS,
        "Stacks stop where it keeps no frame pointers. Set sampling.unwind: Auto, build it with "
        "-fno-omit-frame-pointer, or have its JIT compiler keep them.",
    ),
    Stop.UNCERTAIN_CALLER: Problem(
        StackReason.NO_FRAME_POINTERS,
        "Stacks stop in code that has no unwind information, and may have no frame of its own. "
        "Build it with -fasynchronous-unwind-tables, or have its JIT compiler keep frame "
        "pointers.",
    ),
    Stop.UNKNOWN_CODE: Problem(
        StackReason.UNKNOWN_CODE,
        "It was called from code that is no longer mapped, or its process ended before the agent "
        "had its mappings. From Linux 6.1, that befalls only a process with very many of them.",
    ),
}
_TOO_DEEP = Problem(
    StackReason.TRUNCATED,
    f"Its stacks are cut at sampling.stackDepth, which goes up to {MAX_STACK_DEPTH}.",
)
_PAST_ANY_DEPTH = Problem(
    StackReason.TRUNCATED,
    f"Its stacks are cut short at {MAX_STACK_DEPTH} frames, which is the most that can be kept. "
    "Look for a recursion among their innermost frames.",
)
_PRECOMPILED = Problem(
    StackReason.PERF_MAP_INCOMPLETE,
    "Its code was compiled ahead of time, so .NET's perf map leaves it out. Methods get names once "
    "they are hot, or at once under DOTNET_ReadyToRun=0.",
)
UNREAD_FUNCTIONS = Problem(
    StackReason.RUNTIME_NOT_READ,
    "Some of its functions had been moved or freed, or it had ended, by the time that the agent "
    "read their names. That befalls mostly its first seconds, so profile it for longer.",
)
_NO_KERNEL_SYMBOLS = Problem(
    StackReason.NO_KERNEL_SYMBOLS,
    "Some kernel frames have no names: they are in generated code, such as BPF programs. Set "
    "sampling.kernelStacks to false to leave the kernel's frames out.",
)


def of_kernel(symbolizer: Symbolizer, policy: str) -> Problem:
    return symbolizer.kernel.why_unnamed(policy) or _NO_KERNEL_SYMBOLS


def of_generated_code(symbolizer: Symbolizer, policy: str, image: ProcessImage) -> Problem:
    return symbolizer.generated.why_unnamed(image, policy) or NO_SYMBOLS


def of_file(
    symbolizer: Symbolizer, policy: str, image: ProcessImage | None, path: str, stop: Stop | None
) -> Problem:
    """Why stacks stop in it, or else why it has frames with no name."""
    mapped = (each.binary for each in (image.mappings if image else ()))
    binary = next((each for each in mapped if each.path == path), None)
    if not stop and path.endswith(".dll"):
        return _PRECOMPILED
    if not stop:
        return (binary and symbolizer.why_unnamed(binary, policy)) or NO_SYMBOLS
    if binary is None or stop not in (Stop.TABLE_NOT_READY, Stop.NO_UNWIND_INFO):
        return _STOPS[stop]
    if binary.identity is None:
        return causes.UNOPENED
    passing = _STOPS[Stop.TABLE_NOT_READY]
    lack = causes.lack_of(symbolizer.scheduler, binary.identity, UNWIND_TABLE, policy, passing)
    if not isinstance(lack, Outcome):
        return lack or _STOPS[stop]
    again = "" if lack.is_final else " It is tried again within a few minutes."
    return Problem(
        StackReason.UNWIND_TABLE_FAILED,
        f"Its unwind table could not be built: {lack.problem}.{again} With "
        "-fno-omit-frame-pointer it needs none.",
    )


def of_truncation(depth: int) -> Problem:
    return _PAST_ANY_DEPTH if depth >= MAX_STACK_DEPTH else _TOO_DEEP
