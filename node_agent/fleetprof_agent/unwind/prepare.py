"""Makes the product that product.py describes. Runs only in the worker."""

from typing import BinaryIO

from fleetprof_agent.unwind import table
from fleetprof_agent.unwind.marks import Mark, mark_of
from fleetprof_agent.unwind.product import HEADER, ROW_BYTES


def build(stream: BinaryIO, of_runtimes: table.MoreSpans) -> bytes:
    stream.seek(0)
    if stream.read(4) != b"\x7fELF":
        return HEADER.pack(*Mark())
    # The kernel's search needs a row at offset zero, and a row of zeros says nothing.
    return HEADER.pack(*mark_of(stream)) + bytes(ROW_BYTES) + table.build(stream, of_runtimes)
