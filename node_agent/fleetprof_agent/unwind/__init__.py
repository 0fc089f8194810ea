"""What the agent does for the unwinders of bpf/unwind/, which walk stacks in the kernel.

On x86-64, the worker turns a binary's unwind information into a table of 8-byte rows (`table`):
from .eh_frame or .debug_frame, a runtime's own tables, or else the instructions (`inference`).
`landmarks` adds what binaries don't say of fibers and signals.
`loaded_tables` keeps those in the kernel, and `unwinder` says where each process has mapped them.
For each frame, BPF finds the mapping, then the row by binary search, then reads the return address.
`late` finishes the stacks that come before their tables. Elsewhere, and without BTF, there are only
frame pointers.

`ranges` says which code a language runtime unwinds instead.
"""
