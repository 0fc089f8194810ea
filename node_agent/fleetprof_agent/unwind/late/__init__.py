"""Finishing the stacks that were sampled before their tables or mappings were in the kernel.

Such a tick keeps the thread's registers and stack (bpf/unwind/keep.c), and is counted as any other.
`memory` holds the copy. Once the tables have come, `finisher` has `walker` run the tick's own BPF
functions on it. So there is one unwinder and one reader for each runtime, the tables are held only
once, and the verifier vouches for all code that reads what a process controls.

Nothing here runs, or holds memory, while every table that is needed is in the kernel.
"""
