"""Under default settings a framework's stacks are whole."""

import pytest

from fleetprof.api.caps import Caps
from fleetprof.api.tenant_policy import parse_tenant_spec
from fleetprof.profiles.model import TRUNCATED
from tests.support import pythons
from tests.support.engine import names

LAYERS = 80
SERVER = f"""
class Layer:
    def __init__(self, inner): self.inner = inner
    def __call__(self): return self.inner()
def view():
    while True: pass
handler = view
for _ in range({LAYERS}): handler = Layer(handler)
handler()
"""


@pytest.mark.bpf
@pytest.mark.shares
def test_eighty_layers_of_middleware_reach_the_entry(engine, workloads):
    """Each is a Python frame, and several native ones."""
    engine.apply(p={"target": {"all": True}, "collection": {"interval": "1s"}})
    workloads.hold("app", pythons.DEBIANS, "-S", "-c", SERVER).go()

    def settled():
        """With Python frames, and unwound by table to wherever it ends."""
        stacks = [each for each in engine.counts("p") if "view" in pythons.functions(each)]
        return next((s for s in stacks if s.frames[-1].name in ("_start", TRUNCATED.name)), None)

    stack = engine.wait(settled, "a stack of the view")
    assert pythons.functions(stack) == ["view", *["__call__"] * LAYERS, "<module>"]
    assert names(stack)[-1] == "_start" and len(stack.frames) > 256


def test_a_tenant_gets_the_same_depth():
    capped = Caps().apply(parse_tenant_spec({"target": {"pods": {"all": True}}}).scoped("shop"))
    assert (capped.spec.sampling.stack_depth, capped.changes) == (512, ())
