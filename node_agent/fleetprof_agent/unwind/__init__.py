"""Unwind tables: made from binaries in the worker, and searched in the kernel."""
