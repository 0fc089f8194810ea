"""One folder for each kind of profile, and the plan, maps and buffers that they share.

`collector.py` has the interface, and the steps to add a kind.
"""
