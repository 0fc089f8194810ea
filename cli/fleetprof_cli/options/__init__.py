"""Flags that belong together, or that several commands share."""
