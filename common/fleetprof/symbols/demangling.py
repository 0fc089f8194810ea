"""C++ and Rust symbols as a programmer would write them, short enough for a flame graph.

Parameters, return types and Rust's hashes are left out, so overloads share a name. The demangler is
native code and a symbol is untrusted, so on a node only the worker's confined child calls this.
"""

import re

from multi_demangle import DemangleOptions, demangle_symbol  # type: ignore[import-untyped]

MAX_MANGLED_LENGTH = 4096
READABLE_LENGTH = 160
MAX_LENGTH = 512

_NAME_ONLY = DemangleOptions.name_only()
_BRACKET = re.compile(r"\boperator ?(?:<=>|<<=?|>>=?|->\*?|[<>]=?)|->|[<>]")


def demangle(symbol: str) -> str:
    """A symbol that is not mangled, or not soundly, comes back as it is."""
    if not symbol.startswith(("_Z", "_R")) or len(symbol) > MAX_MANGLED_LENGTH:
        return symbol
    try:
        name = demangle_symbol(symbol, _NAME_ONLY)
    except BaseException as error:
        # A panic in Rust arrives as an exception that is no Exception, and can't be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        return symbol
    if len(name) <= READABLE_LENGTH or name == symbol:
        return name or symbol
    name = _without_arguments(name)
    return name if len(name) <= MAX_LENGTH else name[: MAX_LENGTH - 3] + "..."


def _without_arguments(name: str) -> str:
    """`a<b<c>>::d` becomes `a<...>::d`. Rust's `<a as b>::c` has no arguments, and stays."""
    kept, kept_to, depth = [], 0, 0
    for bracket in _BRACKET.finditer(name):
        at = bracket.start()
        if bracket[0] == "<" and (depth or name[at - 1 : at] not in ("", "<")):
            if not depth:
                kept.append(name[kept_to:at] + "<...>")
            depth += 1
        elif bracket[0] == ">" and depth:
            depth -= 1
            kept_to = bracket.end()
    return name if depth else "".join(kept) + name[kept_to:]
