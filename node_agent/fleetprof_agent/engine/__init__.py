"""Runs a node's policies: decides what the kernel should do, and hands on what it counted."""
