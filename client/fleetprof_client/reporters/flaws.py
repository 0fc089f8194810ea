"""Says when most of a profile is of little use, what is to blame, and the remedy.

It goes by the frames alone, so that a saved file is judged as a fresh one is. Only an agent knows
some causes, such as a runtime's version: for those, it says where to look.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from fleetprof.api.policy import MAX_STACK_DEPTH
from fleetprof.base.escaping import printable
from fleetprof.profiles.map_names import JIT_PATH
from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame, FrameKind, Profile, Stack
from fleetprof_client.reporters.totals import Totals

_MAX_JUDGED = 10_000


class Controls(NamedTuple):
    """What the user of a command can change, and where the agent's own account is."""

    depth: str
    unwind: str
    """Empty where it is always Auto."""
    symbols: str
    status: str


_LATER_SYMBOLS = "pass that to `fleetprof report --symbols` with the profile that -o FILE saves"
OF_FETCH = Controls(
    "sampling.stackDepth", "sampling.unwind: Auto", _LATER_SYMBOLS, "`fleetprof status POLICY`"
)
OF_PROFILE = Controls("--depth", "", _LATER_SYMBOLS, "`fleetprof status`, while a capture runs,")
OF_REPORT = Controls(
    "sampling.stackDepth (for `record` or `profile`, --depth)",
    "sampling.unwind: Auto (for `record`, --unwind Auto)",
    "pass that to --symbols",
    "`fleetprof status POLICY`, or the NAME.status.json of a recording,",
)


class _Runtime(NamedTuple):
    title: str
    kind: str
    files: re.Pattern[str]
    flag: str = ""
    """For one that is named from a perf map."""


_RUNTIMES = (
    _Runtime("Java", "java", re.compile(r"java|libjvm\.so")),
    _Runtime("Node.js", "javascript", re.compile(r"node(js)?|libnode\.so.*")),
    _Runtime("Ruby", "ruby", re.compile(r"ruby[\d.]*|libruby.*")),
    _Runtime("PHP", "php", re.compile(r"(lib)?php(-fpm|-cgi)?[\d.]*(so)?")),
    _Runtime("Python", "python", re.compile(r"python[\d.]*t?|libpython3.*")),
    _Runtime("Erlang", "erlang", re.compile(r"beam\.smp"), "`+JPperf map`"),
    _Runtime(".NET", "dotnet", re.compile(r"dotnet|libcoreclr\.so"), "DOTNET_PerfMapEnabled=3"),
)


class _Flaw(Enum):
    UNNAMED = "lack names"
    INCOMPLETE = "are incomplete"
    TRUNCATED = "are cut short"
    ONLY_NATIVE = "have only the interpreter's own frames"


class _Culprit(NamedTuple):
    process: str = ""
    """For its generated or interpreted code."""
    binary: str = ""
    is_too_deep: bool = False


def flaws_of(totals: Totals, controls: Controls | None) -> Iterator[str]:
    """One sentence for each culprit, and with `controls` its remedy."""
    weights = _thinned(totals.weights())
    runtimes = _runtimes_in(weights)
    unread = _unread(weights, runtimes)
    blames = {flaw: defaultdict[_Culprit, float](float) for flaw in _Flaw}
    for stack, weight in weights.items():
        for flaw, culprit in _flaws_in(stack, not totals.type.ends_in_kernel, unread):
            blames[flaw][culprit] += weight
    whole, found = sum(weights.values()), defaultdict[_Culprit, dict[_Flaw, float]](dict)
    for flaw, own in blames.items():
        if 2 * sum(own.values()) > whole:
            found[max(own, key=own.__getitem__)][flaw] = sum(own.values()) / whole
    for culprit, shares in found.items():
        runtime = runtimes.get(culprit.process)
        facts = " and ".join(f"{share:.0%} {flaw.value}" for flaw, share in shares.items())
        words = facts.replace("% ", "% of stacks ", 1) + _place(culprit, runtime)
        if controls:
            words += f". {_remedy(culprit, runtime, list(shares), weights, controls)}"
        yield words


def flaws_of_one(profile: Profile) -> Iterator[str]:
    """Without remedies."""
    (totals := Totals()).add(profile)
    return flaws_of(totals, None)


def _thinned(weights: Mapping[Stack, float]) -> Mapping[Stack, float]:
    """Of a large profile, the stacks that lie at even steps of its weight."""
    if len(weights) <= _MAX_JUDGED:
        return weights
    step, due, thinned = sum(weights.values()) / _MAX_JUDGED or 1, 0.0, dict[Stack, float]()
    for stack, weight in weights.items():
        steps, due = divmod(due + weight, step)
        if steps:
            thinned[stack] = steps
    return thinned


def _runtimes_in(weights: Mapping[Stack, float]) -> dict[str, _Runtime]:
    """By the process's name."""
    binaries = defaultdict[str, set[str]](set)
    for stack in weights:
        binaries[stack.process].update(frame.binary for frame in stack.frames)
    found = {}
    for process, own in binaries.items():
        names = [process, *(binary.rpartition("/")[2] for binary in own)]
        if runtime := next((it for it in _RUNTIMES if any(map(it.files.fullmatch, names))), None):
            found[process] = runtime
    return found


def _unread(weights: Mapping[Stack, float], runtimes: Mapping[str, _Runtime]) -> set[str]:
    """The processes of an interpreter that have no frame of any language, nor generated code."""
    unread = set(runtimes)
    for stack in weights:
        if stack.process in unread and any(map(_is_of_a_runtime, stack.frames)):
            unread.remove(stack.process)
    return {process for process in unread if runtimes[process].kind in ("ruby", "php", "python")}


def _flaws_in(
    stack: Stack, leaf_matters: bool, unread: set[str]
) -> Iterator[tuple[_Flaw, _Culprit]]:
    code = [frame for frame in stack.frames if frame.kind is not FrameKind.MARKER]
    user = [frame for frame in code if frame.kind is not FrameKind.KERNEL]
    in_process = _Culprit(stack.process)
    if stack.process in unread:
        yield _Flaw.ONLY_NATIVE, in_process
    # Native frames around a language's own are its runtime's, and their names matter less.
    telling = list(filter(_is_of_a_runtime, user)) or user
    nameless = [frame for frame in telling if not frame.is_named]
    if not (nameless and 2 * len(nameless) >= len(telling)):
        nameless = [frame for frame in code[:1] if leaf_matters and not frame.is_named]
    if nameless:
        # A stripped interpreter's names would not be the ones that are wanted.
        is_runtimes = _is_of_a_runtime(nameless[0]) or stack.process in unread
        binary = Counter(frame.binary for frame in nameless).most_common(1)[0][0]
        yield _Flaw.UNNAMED, in_process if is_runtimes else _Culprit(binary=binary)
    if stack.frames[-1:] == (INCOMPLETE,):
        last = user[-1] if user else None
        is_native = last and last.binary and not _is_of_a_runtime(last)
        yield _Flaw.INCOMPLETE, _Culprit(binary=last.binary) if last and is_native else in_process
    elif stack.frames[-1:] == (TRUNCATED,):
        yield _Flaw.TRUNCATED, in_process._replace(is_too_deep=True)


def _is_of_a_runtime(frame: Frame) -> bool:
    return frame.kind.is_source or frame.binary in ("[anon]", JIT_PATH)


def _place(culprit: _Culprit, runtime: _Runtime | None) -> str:
    if culprit.binary:
        return f", chiefly in {printable(culprit.binary)}"
    if not culprit.process:
        return ""
    code = f"the {runtime.title} code of " if runtime else ""
    return f", chiefly in {code}the process {printable(culprit.process)}"


def _remedy(
    culprit: _Culprit,
    runtime: _Runtime | None,
    flaws: Sequence[_Flaw],
    weights: Mapping[Stack, float],
    controls: Controls,
) -> str:
    if culprit.is_too_deep:
        if any(len(each.frames) > MAX_STACK_DEPTH and TRUNCATED in each.frames for each in weights):
            return f"No more than {MAX_STACK_DEPTH} frames can be kept: look for a recursion."
        return f"Raise {controls.depth}, which goes up to {MAX_STACK_DEPTH}."
    if runtime and runtime.flag:
        return f"Start it with {runtime.flag}. If it was, {controls.status} tells why."
    if runtime:
        return (
            f"{runtime.title} needs no flags: {controls.status} tells if its version or the node "
            "is unsupported. If neither is, profile it for longer."
        )
    remedies = []
    if _Flaw.UNNAMED in flaws:
        if culprit.binary == "[kernel]":
            remedies.append("Keep kernel.kptr_restrict below 2, and let the agent have CAP_SYSLOG.")
        elif culprit.binary.endswith(".dll"):
            remedies.append("Start .NET with DOTNET_ReadyToRun=0, and have it write a perf map.")
        elif culprit.binary:
            remedies.append(f"Ship it with its symbols or its debug file, or {controls.symbols}.")
        else:
            remedies.append("Have its JIT compiler write /tmp/perf-PID.map.")
    if _Flaw.INCOMPLETE in flaws:
        build = "build it with -fasynchronous-unwind-tables or -fno-omit-frame-pointer"
        change = build if culprit.binary else "have its code keep frame pointers"
        either = f"Use {controls.unwind}, or {change}" if controls.unwind else change.capitalize()
        remedies.append(f"{either}. If that is so, {controls.status} tells why.")
    return " ".join(remedies)
