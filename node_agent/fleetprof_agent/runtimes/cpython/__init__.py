"""CPython's frames: finding interpreters, having the kernel read them, and naming what it read."""
