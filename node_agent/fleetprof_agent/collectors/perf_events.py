"""What timers and Stream buffers both need of perf_event_open(2)."""

import struct

SYSCALL_NUMBERS = {"x86_64": 298, "aarch64": 241}
SUPPORTED_ARCHITECTURES = frozenset(SYSCALL_NUMBERS)

TYPE_SOFTWARE = 1
ATTRIBUTES = struct.Struct("=IIQQQQQI76x")
"""perf_event_attr: type, size, config, period, sample type, read format, flags and wake-up."""
