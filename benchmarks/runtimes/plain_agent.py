"""As a program: the fleetprof command, without the readers of the four languages."""

import runpy

from fleetprof_agent import runtimes

_READERS = ("hotspot", "v8", "ruby", "php")

if __name__ == "__main__":
    vars(runtimes)["REGISTERED"] = tuple(n for n in runtimes.REGISTERED if n not in _READERS)
    runpy.run_module("fleetprof_cli", run_name="__main__")
