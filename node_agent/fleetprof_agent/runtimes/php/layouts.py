"""Where each version of PHP keeps what php.c reads, in a 64-bit build.

`python -m tools.phps INCLUDE_FOLDER` prints a version's figures, and a test checks these by it.
"""

from typing import NamedTuple


class Layout(NamedTuple):
    """Offsets in bytes, named struct_member. Thread-safe and debug builds have the same."""

    function_opcode_count: int
    function_opcodes: int
    function_file: int
    function_first_line: int
    generator_frame: int = 56
    generator_parent: int = 152
    globals_bailout: int = 416
    globals_frame: int = 488
    transient_flags: int = 0x440000
    """No offset: the flags of closures and trampolines, which are freed while a request lasts."""


class Series(NamedTuple):
    api: int
    """ZEND_MODULE_API_NO. A build from before the first release candidate has another."""
    layout: Layout


SERIES = {
    "7.4": Series(20190902, Layout(60, 64, 136, 144, 64, 160, transient_flags=0x140000)),
    "8.0": Series(20200930, Layout(68, 72, 144, 152)),
    "8.1": Series(20210902, Layout(68, 72, 144, 152)),
    "8.2": Series(20220829, Layout(80, 88, 152, 160)),
    "8.3": Series(20230831, Layout(76, 80, 144, 152)),
    "8.4": Series(20240924, Layout(96, 104, 168, 176)),
    "8.5": Series(20250925, Layout(96, 104, 168, 176, globals_frame=512)),
}
