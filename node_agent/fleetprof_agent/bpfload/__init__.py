"""Compiles the programs in bpf/, and loads them and their maps into the kernel."""
