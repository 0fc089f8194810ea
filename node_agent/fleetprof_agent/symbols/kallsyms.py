"""The kernel's functions, from /proc/kallsyms."""

from collections.abc import Iterable
from itertools import islice, pairwise

from fleetprof.api.reasons import StackReason
from fleetprof_agent.process.build_id import build_id_in
from fleetprof_agent.process.symbol_table import MAX_FUNCTION_BYTES, pack
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.worker.messages import KALLSYMS

NOTES = "/sys/kernel/notes"
MODULES = "/proc/modules"

_PAGE = 4096
_CODE = (b"t", b"T", b"w", b"W")
# Padding before a function, aarch64's mapping symbols, and the linker's marks.
_NOT_FUNCTIONS = (b"__pfx_", b"__cfi_", b"$", b".L")
_SECTION_ENDS = (b"_etext", b"_einittext")
_SECTION_MARKS = (b"_text", b"_stext", b"_sinittext")
# Generated code comes and goes unannounced, so another program may be at that address by now.
_TRANSIENT = (b"[bpf]", b"[__builtin__")


def kernel_build_id() -> str:
    try:
        with open(NOTES, "rb") as notes:
            return build_id_in(notes.read()).hex()
    except OSError:
        return ""


def kernel_table(lines: Iterable[bytes]) -> bytes:
    """A function in a module is called `name<TAB>[module]`.

    kallsyms gives no sizes. A function ends at the next symbol; the last one of a module ends with
    its page, since what follows may be anyone's code.
    """
    places: dict[int, tuple[bytes, bytes]] = {}
    modules: dict[bytes, bytes] = {}
    for line in lines:
        fields = line.split()
        if len(fields) < 3 or not (address := int(fields[0], 16)):
            continue
        name = fields[2]
        module = modules.setdefault(fields[3], fields[3]) if len(fields) > 3 else b""
        if (
            fields[1] not in _CODE
            or name.startswith(_NOT_FUNCTIONS)
            or name in _SECTION_ENDS
            or module.startswith(_TRANSIENT)
        ):
            name = b""
        known = places.get(address)
        if known is None or (name and _rank(name) <= _rank(known[0])):
            places[address] = (name, module)

    functions = []
    for start, following in pairwise([*sorted(places), 1 << 64]):
        name, module = places[start]
        if not name:
            continue
        size = following - start
        if size > MAX_FUNCTION_BYTES or places.get(following, (b"", None))[1] != module:
            size = min(size, _PAGE - start % _PAGE)
        functions.append((start, size, b"%s\t%s" % (name, module) if module else name))
    return pack(functions, b"")


def _rank(name: bytes) -> tuple[bool, bool]:
    is_mark = name in _SECTION_MARKS or name.endswith((b"_text_start", b"_text_end"))
    return not name, is_mark


def loaded_modules() -> list[tuple[bytes, ...]]:
    """Each module's name, size and address: when these change, the table is out of date."""
    try:
        with open(MODULES, "rb") as lines:
            return [(*fields[:2], *fields[5:6]) for fields in map(bytes.split, lines)]
    except OSError:
        return []


def kernel_symbols_problem() -> Problem | None:
    """If kernel frames can't be named on this host."""
    try:
        with open(KALLSYMS, "rb") as lines:
            code = (line for line in lines if line.split()[1] in _CODE)
            if any(int(line.split()[0], 16) for line in islice(code, 16)):
                return None
    except OSError as error:
        return Problem(
            StackReason.KERNEL_SYMBOLS_UNAVAILABLE,
            f"Kernel frames have no names: cannot read {KALLSYMS} ({error.strerror}). "
            "Use a kernel with CONFIG_KALLSYMS, or set sampling.kernelStacks to false.",
        )
    return Problem(
        StackReason.KERNEL_SYMBOLS_HIDDEN,
        f"Kernel frames have no names: {KALLSYMS} hides its addresses. Give the agent CAP_SYSLOG "
        "and set the sysctl kernel.kptr_restrict to 0 or 1, or set sampling.kernelStacks to false.",
    )
