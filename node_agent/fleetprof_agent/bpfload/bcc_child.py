"""The child of compiler.py, and the only place where BCC is imported.

It reads C from stdin, takes the compiler's flags as arguments, and answers with JSON on stdout.
"""

import contextlib
import importlib.util
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

_SYSTEM_PACKAGES = ("lib/python3/dist-packages", "lib*/python3*/site-packages")


def system_bcc() -> Path | None:
    """BCC is a system package. That one package is taken from there, whichever Python this is."""
    found = (Path("/usr").glob(f"{pattern}/bcc/__init__.py") for pattern in _SYSTEM_PACKAGES)
    return next((path for paths in found for path in paths), None)


def _import_bcc() -> Any:
    path = system_bcc()
    spec = importlib.util.spec_from_file_location("bcc", path) if path else None
    if spec and spec.loader:
        sys.modules["bcc"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.BPF
    from bcc import BPF

    return BPF


def _compile(text: str, flags: list[str]) -> dict[str, object]:
    try:
        bpf = _import_bcc()
    except (ImportError, OSError) as error:
        return {"missing": str(error)}
    module, functions = bpf(text=text.encode(), cflags=flags), {}
    for name in re.findall(r"^int (\w+)\(", text, re.MULTILINE):
        # BCC raises nothing more specific for one that an #if has left out.
        with contextlib.suppress(Exception):
            functions[name] = module.dump_func(name).hex()
    return {"functions": functions, "cpu_ns": time.process_time_ns()}


if __name__ == "__main__":
    print(json.dumps(_compile(sys.stdin.buffer.read().decode(), sys.argv[1:])), flush=True)
    os._exit(0)  # Tearing LLVM down takes time, and frees nothing that exiting doesn't.
