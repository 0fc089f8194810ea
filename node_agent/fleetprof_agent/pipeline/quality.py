"""Counts how many stacks are whole and how many frames have names, and blames each flaw on a file.

What is blamed is always one of the policy's own files or processes.
"""

from functools import cache, lru_cache, partial

from fleetprof.profiles.map_names import JIT_PATH
from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame, FrameKind, Stack
from fleetprof_agent.accounting.quality import Blame, Quality
from fleetprof_agent.collectors.stacks import Nameless, RawStack
from fleetprof_agent.pipeline import diagnosis
from fleetprof_agent.runtimes.registry import RuntimeTable
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.unwind.stops import Stop

_ANONYMOUS = "[anon]"
_UNKNOWN_STOP = "unknown"


class QualityCounter:
    def __init__(self, symbolizer: Symbolizer, policy: str) -> None:
        """For one part of the profile of the policy with this UID."""
        self.quality = Quality()
        # Remembered for no longer, so that what is said of a process is up to date.
        self._of_kernel = cache(partial(diagnosis.of_kernel, symbolizer, policy))
        self._of_generated_code = cache(partial(diagnosis.of_generated_code, symbolizer, policy))
        self._of_file = cache(partial(diagnosis.of_file, symbolizer, policy))
        self._of_runtimes = cache(RuntimeTable.problems_of)

    def add(self, raw: RawStack, stack: Stack, count: int) -> None:
        quality, code = self.quality, stack.frames
        blames = []
        if code[-1].kind is FrameKind.MARKER:
            code, marker = code[:-1], code[-1]
            if marker == TRUNCATED:
                quality.truncated += count
                blames.append(Blame(stack.process, diagnosis.of_truncation(len(raw.decode().user))))
            elif marker == INCOMPLETE:
                stop, last = raw.decode().stop, _last_binary(code)
                quality.stops[stop or _UNKNOWN_STOP] += count
                stop = stop or (Stop.BROKEN_CHAIN if raw.image else Stop.UNKNOWN_CODE)
                blames.append(Blame(last or stack.process, self._of_file(raw.image, last, stop)))
        nameless = raw.nameless or _nameless(code)
        raw.nameless = raw.named and nameless
        for binary, kind in nameless.places:
            if kind is FrameKind.KERNEL:
                blames.append(Blame(binary, self._of_kernel()))
            elif raw.image and (kind is FrameKind.JIT or binary == _ANONYMOUS):
                blames.append(Blame(stack.process, self._of_generated_code(raw.image)))
            elif binary == f"[{kind}]":
                blames.append(Blame(stack.process, diagnosis.UNREAD_FUNCTIONS))
            else:
                blames.append(Blame(binary, self._of_file(raw.image, binary, None)))
        if raw.image and raw.runtimes:
            for problem in self._of_runtimes(raw.runtimes, raw.image):
                blames.append(Blame(stack.process, problem))
        for blame in set(blames):
            quality.blames[blame] += count
        quality.samples += count
        quality.frames += len(code) * count
        quality.named_frames += (len(code) - nameless.frames) * count


def _nameless(code: tuple[Frame, ...]) -> Nameless:
    # The test of the name spares nearly every frame the exact one.
    suspects = [each for each in code if "+0x" in each.name or each.name == each.binary]
    places = [(each.binary, each.kind) for each in suspects if not each.is_named]
    return _shared_nameless(len(places), frozenset(places))


_shared_nameless = lru_cache(maxsize=1024)(Nameless)


def _last_binary(code: tuple[Frame, ...]) -> str:
    native = (each for each in reversed(code) if not each.kind.is_source or each.binary == JIT_PATH)
    last = next(native, None)
    return (
        last.binary if last and last.kind is FrameKind.NATIVE and last.binary != _ANONYMOUS else ""
    )
