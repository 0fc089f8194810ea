"""A profiled process as /proc shows it: its mappings and its files. All of it is untrusted."""
