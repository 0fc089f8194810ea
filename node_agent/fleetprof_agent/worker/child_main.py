"""The child's end of child.py: `python -m fleetprof_agent.worker.child_main MODULE:NAME BYTES`."""

import gc
import importlib
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from fleetprof_agent.system import confinement


def function_named(name: str) -> Callable[..., Any]:
    module, _, attribute = name.partition(":")
    function: Callable[..., Any] = getattr(importlib.import_module(module), attribute)
    return function


def main(name: str, max_bytes: int) -> None:
    confinement.die_with_parent()
    confinement.step_back()
    # What a child builds has no cycles, and in a fork a collection would copy every shared page.
    gc.disable()
    function, arguments = function_named(name), pickle.load(sys.stdin.buffer)
    if max_bytes:
        confinement.limit_data(max_bytes)
    for result in function(*arguments):
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    os._exit(0)  # Taking its objects apart would cost a good part of what making them did.


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
