"""Samples running threads, on cpu-clock timers."""
