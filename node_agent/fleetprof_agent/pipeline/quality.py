"""Judges named stacks: how many are whole, how many frames have names, and what is to blame."""

from functools import cached_property, lru_cache

from fleetprof.api.policy import MAX_STACK_DEPTH
from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame, FrameKind, Stack
from fleetprof_agent.accounting.quality import NO_SYMBOLS, Blame, Quality
from fleetprof_agent.collectors.stacks import Nameless, RawStack
from fleetprof_agent.process.binaries import Binary
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.runtimes.perfmap.maps import MapState
from fleetprof_agent.symbols import causes
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.unwind.product import UNWIND_TABLE
from fleetprof_agent.unwind.stops import Stop
from fleetprof_agent.worker.jobs import Outcome
from fleetprof_agent.worker.runner import FILE_GONE

_ANONYMOUS = "[anon]"
_UNKNOWN_STOP = "unknown"

_STOPS = {
    Stop.TABLE_NOT_READY: Problem(
        "TableNotReady",
        "Its stacks stop early while its unwind table is on its way. That passes, unless its "
        "processes end first.",
    ),
    Stop.NO_UNWIND_INFO: Problem(
        "NoUnwindInfo",
        "Stacks stop in code that it does not describe. Build it with "
        "-fasynchronous-unwind-tables or -fno-omit-frame-pointer.",
    ),
    Stop.UNSUPPORTED_RULE: Problem(
        "UnsupportedRule",
        "Stacks stop in frames that an unwind table can't express, as in some hand-written "
        "assembly. Only a build without that code helps.",
    ),
    Stop.UNREADABLE_STACK: Problem(
        "UnreadableStack",
        "Its callers' frames were not in memory. That comes of swapping, or of coroutines whose "
        "stacks have no marked beginning.",
    ),
    Stop.NO_TABLE_MEMORY: Problem(
        "NoTableMemory", "Its unwind table does not fit. Raise the agent's --max-map-memory."
    ),
    Stop.BROKEN_CHAIN: Problem(
        "NoFramePointers",
        "Stacks stop where it keeps no frame pointers. Set sampling.unwind: Auto, build it with "
        "-fno-omit-frame-pointer, or start a JVM with -XX:+PreserveFramePointer.",
    ),
    Stop.UNKNOWN_CODE: Problem(
        "UnknownCode",
        "It was called from code that is no longer mapped, or its process ended before the agent "
        "saw it. Profile a process that lives longer.",
    ),
}
_TOO_DEEP = Problem(
    "Truncated", f"Its stacks are cut at sampling.stackDepth, which goes up to {MAX_STACK_DEPTH}."
)
_PAST_ANY_DEPTH = Problem(
    "Truncated",
    f"Its stacks are cut short at {MAX_STACK_DEPTH} frames, which is the most that can be kept. "
    "Look for a recursion among their innermost frames.",
)
_NO_KERNEL_SYMBOLS = Problem(
    "NoKernelSymbols",
    "Some kernel frames have no names: they are in generated code, such as BPF programs. Set "
    "sampling.kernelStacks to false to leave the kernel's frames out.",
)


class QualityCounter:
    """Of one piece of a profile, so that what it says of a process is up to date."""

    def __init__(self, symbolizer: Symbolizer, policy: str) -> None:
        """`policy` is the UID of the one whose piece it is."""
        self.quality = Quality()
        self._symbolizer, self._policy = symbolizer, policy
        self._of_files: dict[tuple[ProcessImage | None, str, Stop | None], Problem] = {}
        self._of_python: dict[ProcessImage, Problem | None] = {}
        self._of_jit: dict[ProcessImage, Problem] = {}

    def add(self, raw: RawStack, stack: Stack, count: int) -> None:
        quality, code = self.quality, stack.frames
        blames, ends_in_a_guess = [], False
        if code[-1].kind is FrameKind.MARKER:
            code, marker = code[:-1], code[-1]
            if marker == TRUNCATED:
                quality.truncated += count
                is_deepest = len(raw.decode().user) >= MAX_STACK_DEPTH
                blames.append(Blame(stack.process, _PAST_ANY_DEPTH if is_deepest else _TOO_DEEP))
            elif marker == INCOMPLETE:
                stop, last = raw.decode().stop, _last_binary(code)
                quality.stops[stop or _UNKNOWN_STOP] += count
                stop = stop or (Stop.BROKEN_CHAIN if raw.image else Stop.UNKNOWN_CODE)
                blames.append(Blame(last or stack.process, self._of_file(raw.image, last, stop)))
                ends_in_a_guess = stop is Stop.TABLE_NOT_READY and len(code) > 1
        nameless = raw.nameless or _nameless(code)
        raw.nameless = raw.named and nameless
        # With no table yet, the last frame is a frame pointer's guess, and may be in no function.
        for binary, kind in (_nameless(code[:-1]) if ends_in_a_guess else nameless).places:
            if kind is FrameKind.KERNEL:
                blames.append(Blame(binary, self._of_kernel))
            elif raw.image and (kind is FrameKind.JIT or binary == _ANONYMOUS):
                blames.append(Blame(stack.process, self._jit_problem(raw.image)))
            else:
                blames.append(Blame(binary, self._of_file(raw.image, binary)))
        if python := self._python_problem(raw):
            blames.append(Blame(stack.process, python))
        for blame in set(blames):
            quality.blames[blame] += count
        quality.samples += count
        quality.frames += len(code) * count
        quality.named_frames += (len(code) - nameless.frames) * count

    @cached_property
    def _of_kernel(self) -> Problem:
        return self._symbolizer.why_kernel_unnamed(self._policy) or _NO_KERNEL_SYMBOLS

    def _of_file(self, image: ProcessImage | None, path: str, stop: Stop | None = None) -> Problem:
        """Why stacks stop in it, or else why it has frames with no name."""
        key = (image, path, stop)
        if key not in self._of_files:
            mapped = (each.binary for each in (image.mappings if image else ()))
            binary = next((each for each in mapped if each.path == path), None)
            if stop:
                self._of_files[key] = (binary and self._why_no_table(binary, stop)) or _STOPS[stop]
            else:
                why = binary and self._symbolizer.why_unnamed(binary, self._policy)
                self._of_files[key] = why or NO_SYMBOLS
        return self._of_files[key]

    def _why_no_table(self, binary: Binary, stop: Stop) -> Problem | None:
        if stop not in (Stop.TABLE_NOT_READY, Stop.NO_UNWIND_INFO):
            return None
        if binary.identity is None:
            return causes.UNOPENED
        scheduler, passing = self._symbolizer.scheduler, _STOPS[Stop.TABLE_NOT_READY]
        lack = causes.lack_of(scheduler, binary.identity, UNWIND_TABLE, self._policy, passing)
        if lack is FILE_GONE:
            return causes.UNOPENED
        if not isinstance(lack, Outcome):
            return lack
        again = "" if lack.is_final else " It is tried again within a few minutes."
        return Problem(
            "UnwindTableFailed",
            f"Its unwind table could not be built: {lack.problem}.{again} With "
            "-fno-omit-frame-pointer it needs none.",
        )

    def _python_problem(self, raw: RawStack) -> Problem | None:
        if raw.image is None or raw.runtimes is None:
            return None
        if raw.image not in self._of_python:
            self._of_python[raw.image] = raw.runtimes.interpreters.problem_of(raw.image)
        return self._of_python[raw.image]

    def _jit_problem(self, image: ProcessImage) -> Problem:
        if image not in self._of_jit:
            report = self._symbolizer.perf_map_of(image)
            reason = "PerfMapMissing" if report.state is MapState.MISSING else "PerfMapIncomplete"
            message = f"Its generated code has no names. {report.message}"
            self._of_jit[image] = Problem(reason, message)
            if report.state is MapState.UNREAD and image.jit:
                self._of_jit[image] = causes.waiting(self._symbolizer.scheduler, self._policy)
        return self._of_jit[image]


def _nameless(code: tuple[Frame, ...]) -> Nameless:
    # The test of the name spares nearly every frame the exact one.
    suspects = [each for each in code if "+0x" in each.name or each.name == each.binary]
    places = [(each.binary, each.kind) for each in suspects if not each.is_named]
    return _shared_nameless(len(places), frozenset(places))


_shared_nameless = lru_cache(maxsize=1024)(Nameless)


def _last_binary(code: tuple[Frame, ...]) -> str:
    native = (each for each in reversed(code) if each.kind is not FrameKind.PYTHON)
    last = next(native, None)
    return (
        last.binary if last and last.kind is FrameKind.NATIVE and last.binary != _ANONYMOUS else ""
    )
