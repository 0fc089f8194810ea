"""Terminals and pipes."""
