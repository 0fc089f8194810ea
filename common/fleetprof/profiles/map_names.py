"""From what a compiler calls a piece of code in its perf map, to the function's lasting name.

Tiers, positions, addresses, signatures and serial numbers all differ between two runs or releases
of one program. Each dialect gives None for a name that is not one of its functions.
"""

import re
from collections.abc import Callable, Iterable

from fleetprof.profiles.java_names import method_name
from fleetprof.profiles.model import Frame, FrameKind

JIT_PATH = "[jit]"
"""The binary of every frame that a perf map has named."""
MAX_NAME_BYTES = 512

Dialect = Callable[[str], Frame | None]

_V8_FUNCTION = re.compile(
    r"(JS|LazyCompile|Function|InterpretedFunction|Script|Eval):(?:[~^]|o?[*+]'?)?"
    r"(.*?)(?::\d+){0,2}",
    re.DOTALL,
)
_V8_PATH = re.compile(r" (?=/|file://|node:)")
_HOTSPOT_METHOD = re.compile(r"\S+ ([^\s(]+)\.([^\s(.]+)\(")
_DOTNET_STUB = re.compile(r"stub(?:<\d+>)? ")
_DOTNET_SERIAL = re.compile(r"`\d+|(?<=^lambda_method)\d+|(?<=^Regex)\d+(?=_)")
_CSHARP_GENERATED = re.compile(r"<(.+)>([bdg])(?:__([^|<>]*).*)?")
_ERLANG_FUNCTION = re.compile(r"\$(.+:.+?)(?:-CodeInfoPrologue)?")


def frame_for(name: str, dialects: Iterable[Dialect]) -> Frame:
    found = next(filter(None, (dialect(name) for dialect in dialects)), None)
    return found if found and found.name else Frame(name, FrameKind.JIT, JIT_PATH)


def v8(name: str) -> Frame | None:
    """`JS:*price /app/shop.js:12:15`. Both the function and the path may have spaces."""
    if name.startswith("Builtin:"):
        return Frame(name.replace(":", "s_", 1), FrameKind.JIT, JIT_PATH)
    if name.startswith(("RegExp:", "RegExp.")):
        return Frame("<regexp>", FrameKind("javascript"), JIT_PATH)
    if not (found := _V8_FUNCTION.fullmatch(name)):
        return None
    tag, rest = found.groups()
    parts = _V8_PATH.split(rest, 1) if _V8_PATH.search(rest) else rest.rsplit(" ", 1)
    function, file = parts[0], "".join(parts[1:]).removeprefix("file://")
    function = function or _nameless_javascript(file, is_top_level=tag in ("Script", "Eval"))
    return Frame(function, FrameKind("javascript"), JIT_PATH, file=file)


def _nameless_javascript(file: str, is_top_level: bool) -> str:
    """After its module, as far as that is the same wherever the program is installed."""
    _, is_package, module = file.rpartition("node_modules/")
    if not is_package and not file.startswith("node:"):
        module = file.rpartition("/")[2]
    return f"<{'module' if is_top_level else 'anonymous'} {module}".rstrip() + ">"


def hotspot(name: str) -> Frame | None:
    """`long com.shop.Cart$$Lambda$14/0x0000000800c03000.apply(int)`"""
    if not (found := _HOTSPOT_METHOD.match(name)):
        return None
    return Frame(method_name(found[1].replace(".", "/"), found[2]), FrameKind("java"), JIT_PATH)


def dotnet(name: str) -> Frame | None:
    """`instance int64 [Shop] Shop.Cart+<>c::<Main>b__5_0(int32)[OptimizedTier1]`"""
    if stub := _DOTNET_STUB.match(name):
        return Frame(f"stub {name[stub.end() :]}", FrameKind.JIT, JIT_PATH)
    head, colons, tail = name.partition("::")
    _, assembly_end, owner = head.rpartition("] ")
    if not (colons and assembly_end):
        return None
    # Closures are kept in classes of the compiler's own.
    types = [each for each in owner.partition("[")[0].split("+") if not each.startswith("<>c")]
    method = tail.partition("(")[0].partition("[")[0]
    # An async method or an iterator is the MoveNext of a class that is named after it.
    is_resumed = method == "MoveNext" and types and types[-1].startswith("<")
    parts = (_DOTNET_SERIAL.sub("", each) for each in (types if is_resumed else (*types, method)))
    return Frame(".".join(map(_as_written, parts)), FrameKind("dotnet"), JIT_PATH)


def _as_written(part: str) -> str:
    """C#'s compiler numbers lambdas (b), state machines (d) and local functions (g)."""
    inner = ""
    while found := _CSHARP_GENERATED.fullmatch(part):
        part, inner = found[1], {"b": ".lambda", "d": "", "g": f".{found[3]}"}[found[2]] + inner
    return part + inner


def erlang(name: str) -> Frame | None:
    """`$shop:price/0`, and `$global::garbage_collect` for the code that all modules share."""
    if not (found := _ERLANG_FUNCTION.fullmatch(name)):
        return None
    return Frame(found[1], FrameKind.JIT if "::" in found[1] else FrameKind("erlang"), JIT_PATH)
