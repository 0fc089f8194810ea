"""Puts PHP's frames among the native ones, in the place of the VM's own.

Each native frame of execute_ex stands for a run of PHP frames. What it calls to carry out an opcode
is those functions' own time: compiled code, a handler, or the C side of an internal function.
"""

import re
from collections.abc import Sequence
from itertools import groupby

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.interface import Placement, RawFrames
from fleetprof_agent.runtimes.interleave import place_runs
from fleetprof_agent.runtimes.php.builds import LOOP_CALLERS, Build
from fleetprof_agent.runtimes.php.functions import FLAGS_SHIFT, LINE_MASK, Functions

REGEX = Frame("[compiled regex]", FrameKind.JIT, "[jit]")

_OF_THE_VM = re.compile(r"ZEND_\w+_HANDLER|zend_\w+_helper|zi[fm]_")
_FROM_C = shared.RUNTIME_CALLED_FROM_C << FLAGS_SHIFT
_ENDING = (shared.RUNTIME_OUTERMOST | shared.RUNTIME_CALLER_LOST) << FLAGS_SHIFT

_Link = tuple[int, int]


def place(
    functions: Functions,
    php: tuple[str, Build] | None,
    native: Sequence[Frame],
    is_whole: bool,
    raw: RawFrames,
) -> Placement:
    """`php` is the path of the file that holds it, and its build, if those are known."""
    generated: dict[int, list[Frame]] = {}
    chain = []
    for at, link in zip(raw.places, raw.words, strict=True):
        if not _has(link, shared.PHP_IS_COMPILED | shared.PHP_IS_REGEX):
            chain.append(link)
        elif at < len(native):
            generated[at] = [REGEX] * _has(link, shared.PHP_IS_REGEX)
    if not chain:
        return Placement(generated)

    path, build = php or ("", Build(""))
    loops = [
        at for at, each in enumerate(native) if each.binary == path and build.in_loop(each.offset)
    ]
    chain = _with_generators_in_order(chain)
    if any(not shown and (not loops or at < loops[0]) for at, shown in generated.items()):
        # Compiled code does not keep its opline, so the frame's is that of some earlier statement.
        chain[0] = (chain[0][0], chain[0][1] & ~LINE_MASK)

    flags = [position >> FLAGS_SHIFT for _, position in chain]
    entry = _entry_without_loop(native, loops, flags) if is_whole else []
    frames = functions.frames(None, chain)
    placement = place_runs(entry + loops, len(native), is_whole, frames, flags)
    for at in entry:
        placement.runs[at].append(native[at])
    hidden: dict[int, list[Frame]] = {
        at: []
        for loop in loops
        if (run := placement.runs.get(loop))
        for at in _own_frames(native, loop, generated, path, is_internal=not run[0].file)
    }
    return placement._replace(runs=hidden | generated | placement.runs)


def _has(link: _Link, flags: int) -> bool:
    return bool(link[1] >> FLAGS_SHIFT & flags)


def _with_generators_in_order(chain: list[_Link]) -> list[_Link]:
    """Those that delegate come outermost first, and belong to the run of the one before them."""
    ordered: list[_Link] = []
    for is_delegating, group in groupby(chain, lambda link: _has(link, shared.PHP_IS_DELEGATING)):
        links = list(group)
        if is_delegating and ordered:
            links = [(function, position & ~_ENDING) for function, position in reversed(links)]
            ordered[-1] = (ordered[-1][0], ordered[-1][1] & ~_FROM_C)
            links[-1] = (links[-1][0], links[-1][1] | _FROM_C)
        ordered += links
    ordered[-1] = (ordered[-1][0], ordered[-1][1] | chain[-1][1] & _ENDING)
    return ordered


def _entry_without_loop(native: Sequence[Frame], loops: list[int], flags: list[int]) -> list[int]:
    """A call from C is in the chain a little longer than its loop is on the stack, and a frame
    pointer can skip that loop. The innermost run then goes before the function that makes the call.
    """
    if sum(each & shared.RUNTIME_CALLED_FROM_C != 0 for each in flags) != len(loops) + 1:
        return []
    inner = native[: loops[0]] if loops else native
    return [at for at, frame in enumerate(inner) if frame.name in LOOP_CALLERS][-1:]


def _own_frames(
    native: Sequence[Frame],
    loop: int,
    generated: dict[int, list[Frame]],
    path: str,
    *,
    is_internal: bool,
) -> range:
    """Handlers have no names in a stripped build, and are known by being what the loop calls."""
    unnamed_left, first = 1 + is_internal, loop
    while first:
        frame = native[first - 1]
        if first - 1 in generated:
            is_own = not generated[first - 1]
        elif frame.is_named:
            is_own = bool(_OF_THE_VM.match(frame.name))
        else:
            is_own = unnamed_left > 0 and (
                frame.binary == path or frame.binary.endswith("/opcache.so")
            )
            unnamed_left -= 1
        if not is_own:
            break
        first -= 1
    return range(first, loop)
