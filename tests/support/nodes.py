"""Runs the programs of tests/workloads/v8."""

import re
import tempfile
from pathlib import Path

import pytest

from tests.support.waiting import wait_for
from tests.support.workloads import SOURCES
from tools.languages import NODE_VERSIONS, SYSTEM

TIMEOUT_S = 120
VERSIONS = [pytest.param(v, marks=[] if v == SYSTEM else pytest.mark.slow) for v in NODE_VERSIONS]
# V8 prints through the C library, which would hold it back.
_UNBUFFERED = ("sh", "-c", 'exec stdbuf -o0 "$@" >"$0"')


class Program:
    """It has printed `ready`. The flags let it choose its functions' tiers, and collect."""

    def __init__(self, workloads, exits, cgroup, node, script, *flags):
        self._log = Path(exits.enter_context(tempfile.TemporaryDirectory()), "output")
        self._log.touch()
        flags = ("--allow-natives-syntax", "--expose-gc", *flags)
        argv = ("nice", "env", "-C", self._log.parent, node, *flags, SOURCES / "v8" / script)
        self._workload = workloads.hold(cgroup, *_UNBUFFERED, self._log, *argv).go()
        exits.callback(self._workload.kill)
        self.pid, self.cgroup = self._workload.pid, workloads.path(cgroup)
        wait_for(lambda: "ready\n" in self.output, TIMEOUT_S, script)

    @property
    def output(self):
        return self._log.read_text()

    def printed(self, label, index):
        """The address that %DebugPrint gave after this label, for one of the functions."""
        function = self.output.split("DebugPrint: ")[1 + index]
        return int(re.search(rf"- {label}: (0x[0-9a-f]+)", function)[1], 16)
