"""The hook on sched_switch, and the stages that it shares, under a strict verifier."""

import os

import pytest

from fleetprof.profiles.model import FrameKind
from tests.support.rig import Rig, counts_of, names
from tests.support.sleepers import kernel_names, off_cpu_spec
from tests.support.workloads import Yard

pytestmark = pytest.mark.bpf
SOURCE = "import time\ndef doze(): time.sleep(0.05)\nwhile True: doze()"


def test_the_off_cpu_programs_load_and_see_a_python_process_sleep():
    with Yard() as yard, Rig(yard.root) as rig:
        rig.apply(off=off_cpu_spec(all=True))
        assert rig.report("off").state == "Profiling", rig.notices("off")
        workload = yard.hold("app", "/usr/bin/python3", "-S", "-c", SOURCE).go()
        os.setpriority(os.PRIO_PROCESS, workload.pid, 19)

        def states():
            return {
                stack.state
                for stack in counts_of(rig.blocks["off"])
                if names(stack, FrameKind.PYTHON) == ["doze", "<module>"]
                and kernel_names(stack)[:1] == ["__schedule"]
                and "do_nanosleep" in kernel_names(stack)
            }

        rig.wait(lambda: states() == {"sleeping", "runnable"})
