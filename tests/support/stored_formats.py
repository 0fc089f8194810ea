"""What the files in tests/common/profiles/fixtures hold. Don't change it."""

from fleetprof.profiles.labels import Labels, Pod
from fleetprof.profiles.model import Frame, FrameKind, Stack
from tests.support.profiles import MAIN, START_NS, checkout, streamed
from tools import host

PACKED_1 = host.CHECKOUT / "tests/common/profiles/fixtures/packed-1.stacks"


def with_every_field():
    view = Frame("größe", FrameKind.PYTHON, file="/app/views.py", line=41)
    pod = Pod("shop", "web-1", "server", "web:1", "Deployment", "web", "5d8c7", "0b1e")
    timed = Stack(
        (view, MAIN), Labels.of(pod, process="python3", pid=7, route="/cart", export="{}")
    )
    profile = checkout()
    profile.intervals.append(streamed(3, {timed: [(START_NS + 5, 7), (START_NS + 9, 8)]}))
    profile.intervals[1].at_risk = frozenset([pod])
    profile.intervals[1].cpu_tax, profile.intervals[1].node_tax = 0.001, 0.039
    return profile
