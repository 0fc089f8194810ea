"""Knows a file's top level by its place in the stack, where nothing else is left of it.

It is garbage once it has run, so a late walk of a process's first stacks often finds it collected.
"""

from collections.abc import Sequence

from fleetprof.profiles.model import Frame
from fleetprof_agent.runtimes.v8.codes import JAVASCRIPT, UNREAD

MODULE = Frame("<module>", JAVASCRIPT)

# Each of Node's loaders passes so many arguments, with `this`, to nothing else.
_LOADERS = {
    ("Module._compile", "node:internal/modules/cjs/loader", 6),
    ("compileForInternalLoader", "node:internal/bootstrap/realm", 7),
}
# C++ calls Node's main script, which is known by what it calls.
_CALLED_BY_MAIN = {
    ("executeUserEntryPoint", "node:internal/modules/run_main", 5),
    ("prepareMainThreadExecution", "node:internal/process/pre_execution", 5),
}


def name_modules(named: list[list[Frame]], arguments: Sequence[int]) -> None:
    """Both have an item for each of a stack's frames, leaf first."""
    for at, (frames, count) in enumerate(zip(named, arguments, strict=True)):
        if frames != [UNREAD]:
            continue
        callers = [(it.name, it.file, count) for each in named[at + 1 : at + 2] for it in each[:1]]
        callees = [(it.name, it.file, count) for each in named[at - 1 : at] for it in each[-1:]]
        if _LOADERS.intersection(callers) or _CALLED_BY_MAIN.intersection(callees):
            named[at] = [MODULE]
