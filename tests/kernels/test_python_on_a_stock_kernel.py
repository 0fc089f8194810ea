"""The programs for CPython pass Debian's verifier, and read frames there."""

import os
import sys

import pytest

from tests.support import pythons
from tests.support.rig import Rig, spec
from tests.support.workloads import Yard

pytestmark = pytest.mark.bpf
PROGRAM = "def inner():\n while True: pass\ndef outer(): inner()\nouter()"


def test_python_frames_are_read():
    with Yard() as yard, Rig(yard.root) as rig:
        workload = yard.hold("app", sys.executable, "-S", "-c", PROGRAM).go()
        # Or the worker, which is nice, would take minutes here.
        os.setpriority(os.PRIO_PROCESS, workload.pid, 19)
        wanted = spec(hz=97, kernel=False, all=True)
        wanted["sampling"]["unwind"] = "FramePointer"
        rig.apply(python=wanted)
        probe = pythons.probe_of(rig)
        rig.wait(lambda: probe.pids or probe.failure, "the programs for CPython")
        assert not probe.failure
        for stack in pythons.gather(rig, "python", 20):
            frames = [(frame.name, frame.line) for frame in pythons.python_frames(stack)]
            assert frames == [("inner", 2), ("outer", 3), ("<module>", 4)]
