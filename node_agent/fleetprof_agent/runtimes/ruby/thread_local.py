"""Finds a thread-local variable that has no symbol, from x86-64 code that reads it.

A function that begins by loading the variable does so in one of a few ways, which depend on whether
it is in a library, and on the compiler's flags. Runs only in the worker.
"""

import re

from fleetprof_agent.runtimes.ruby.builds import Access, ThreadLocal

# call, direct or through the GOT, with the prefixes that linkers pad it with.
_CALL = rb"[\x66\x67\x48]{0,3}(?:\xe8|\xff\x15)...."
_LOAD_THREAD_POINTER = rb"\x64\x48\x8b\x04\x25\0\0\0\0"
# mov, lea or add, of an offset from %rax.
_PLUS_OFFSET = rb"(?:[\x48\x4c][\x8b\x8d][\x80\x88\x90\x98\xa8\xb0\xb8]|\x48\x05)"
_BELOW_ZERO = rb"(?P<offset>..\xff\xff)"
_WAYS = [
    (access, re.compile(pattern, re.DOTALL))
    for access, pattern in (
        # lea slot(%rip), %rdi; call __tls_get_addr. The first is for the variable, and the
        # second for its block.
        (Access.INDEX, rb"\x66\x48\x8d\x3d(?P<slot>....)" + _CALL),
        (
            Access.INDEX,
            rb"\x48\x8d\x3d(?P<slot>....)" + _CALL + _PLUS_OFFSET + rb"(?P<offset>....)",
        ),
        # lea slot(%rip), %rax; call *(%rax)
        (Access.DESCRIPTOR, rb"\x48\x8d\x05(?P<slot>....)\xff\x10"),
        # mov slot(%rip), %rax; mov %fs:(%rax), ...
        (Access.OFFSET, rb"\x48\x8b\x05(?P<slot>....).{0,8}?\x64[\x48\x4c]\x8b[\x00\x10\x18\x38]"),
        # mov %fs:offset, ..., and the two ways in which linkers shorten the others to that.
        (Access.FIXED, rb"\x64[\x48\x4c]\x8b.\x25" + _BELOW_ZERO),
        (Access.FIXED, _LOAD_THREAD_POINTER + _PLUS_OFFSET + _BELOW_ZERO),
        (Access.FIXED, rb"\x48\xc7\xc0" + _BELOW_ZERO + rb".{0,8}?\x64"),
    )
]


def read_by(code: bytes, address: int) -> ThreadLocal | None:
    """The first variable that this code reads, which lies at `address`."""
    found = [(match, access) for access, pattern in _WAYS if (match := pattern.search(code))]
    if not found:
        return None
    match, access = min(found, key=lambda each: each[0].start())
    numbers = {
        name: int.from_bytes(value, "little", signed=True)
        for name, value in match.groupdict().items()
    }
    slot = address + match.end("slot") + numbers["slot"] if "slot" in numbers else 0
    return ThreadLocal(access, slot, numbers.get("offset", 0))
