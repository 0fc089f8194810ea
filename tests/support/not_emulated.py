"""Why a BPF test can mean nothing in the guest of `make test-kernels`. Each is a decorator."""

import pytest

TICK_RATE = pytest.mark.not_emulated(
    "holds samples to a rate: an emulated timer drops ticks, and tells the guest nothing of it"
)
TICK_COST = pytest.mark.not_emulated("rests on what a tick or the agent costs on a real CPU")
TOO_LONG = pytest.mark.not_emulated(
    "builds or runs a large program, such as the JVM, which would take many minutes"
)
TOO_BRIEF = pytest.mark.not_emulated(
    "has a process that ends before an emulated agent can read its mappings"
)
NETWORK_ROOT = pytest.mark.not_emulated(
    "walks a path through the kernel's cache alone, which the guest's root on 9p never allows"
)
