"""One folder for each language runtime whose frames the native unwinder can't read or name.

A folder has one or both of these modules, and nothing else is imported from outside it:

- `runtime.py`, whose `RUNTIME` is a subclass of `interface.Runtime`, for what is read from live
  processes. If BPF has to walk its frames, that code is `bpf/runtimes/NAME.c`.
- `binary.py`, a `binaries.BinaryReader`, for tables that its toolchain leaves in ELF files. It runs
  only in the worker, so that the agent never imports a parser of files.
"""

import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

REGISTERED = ("cpython", "go", "hotspot", "php", "ruby", "v8", "perfmap")


def modules_named(module: str) -> Iterator[tuple[str, Any]]:
    """Each registered runtime that has such a module, and that module."""
    for name in REGISTERED:
        if importlib.util.find_spec(path := f"{__name__}.{name}.{module}"):
            yield name, importlib.import_module(path)
