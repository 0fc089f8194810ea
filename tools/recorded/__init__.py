"""Stacks recorded from real processes, and the BPF C run on them with no kernel and no root.

`python -m tools.recorded` records a case. `case.py` has the format, and `replay.py` runs one.
"""
