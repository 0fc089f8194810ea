"""Reads the profiles that other tools write."""
