"""A JVM's stack is whole and right at each instruction: in prologues, adapters and stubs too."""

import platform
import re
from collections import Counter

import pytest

from fleetprof_agent.runtimes.hotspot.namer import UNREAD
from tests.support import not_emulated
from tests.support.jvm import held, versions
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE

pytestmark = [
    not_emulated.TOO_LONG,
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}Java"),
]

MIXED = ("-XX:CompileCommand=exclude,Calls.slow*", "-XX:CompileCommand=dontinline,Calls.via*")
SERVER = ("-XX:-TieredCompilation",)
TIERS = [
    pytest.param(SERVER, id="c2"),
    pytest.param(("-XX:TieredStopAtLevel=3",), id="c1", marks=pytest.mark.slow),
    pytest.param((*SERVER, "-XX:+PreserveFramePointer"), id="pointers", marks=pytest.mark.slow),
]
# From Calls.java: all that may be on the stack of its own methods, outermost first.
POSSIBLE = re.compile(
    r"main( round( (viaAdapters( slow( apart)?| slowToo)?|viaVtable( side)?|viaItable( area)?|"
    r"viaLambda( lambda\$static)?|viaHandle( target)?|viaException( apartFailing)?|"
    r"viaNative|viaIntrinsics|viaAllocation))?)?"
)
STEPS, EVERY_NATIVE = 12_000, 100
_SP = 19


def own_path(walk):
    owners = [frame.name.rpartition(".") for frame in reversed(walk.frames)]
    return " ".join(name for owner, _, name in owners if re.fullmatch(r"Calls(\$\w+)?", owner))


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("build", versions("default", "zgc", "interpreter"))
def test_each_instruction_has_its_true_callers(build, tier, tmp_path):
    walks = {}
    with held(build, "Calls", tmp_path, *MIXED, *tier, arguments=["30000"]) as java:
        java.hold()
        vm = java.jvm.vm
        for step in range(100 * STEPS):
            place = (java.step(), java.case.registers[_SP])
            is_generated = 0 <= place[0] - vm.code_start < vm.code_bytes
            if place not in walks and (is_generated or not step % EVERY_NATIVE):
                walks[place] = walk = java.walk()
                # It is held while it says that it is ready.
                if "java.io.PrintStream.println" in (frame.name for frame in walk.frames):
                    walks[place] = None
            if step >= STEPS and sum(map(bool, walks.values())) > 1000:
                break
    walks = list(filter(None, walks.values()))
    whole = [each for each in walks if each.stack.reached_null and UNREAD not in each.frames]
    paths = Counter(map(own_path, whole))
    wrong = [each for each in whole if not POSSIBLE.fullmatch(own_path(each))]
    assert [[frame.name for frame in each.frames] for each in wrong] == []
    assert len(whole) >= 0.995 * len(walks), [it.frames[:2] for it in walks if it not in whole]
    assert len({path.split()[2] for path in paths if path.count(" ") > 1}) == 9
    assert "main round viaAdapters slow apart" in paths
