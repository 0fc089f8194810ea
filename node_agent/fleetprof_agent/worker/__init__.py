"""Child processes (child.py), and the worker: the one that parses the files that workloads map.

A job goes scheduler -> runner -> client -> fork_server -> sandbox, and its result is kept on disk,
so that a build is parsed once however many containers run it. Its CPU time is tax, charged to the
policies whose samples need the file.
"""
