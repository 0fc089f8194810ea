"""Stacks are written leaf first: L is the loop, and a capital is a Python frame that C called."""

import pytest

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.cpython.interleave import weave

MARKERS = {"...": TRUNCATED, "?": INCOMPLETE}
ENDS = {"whole": shared.PYTHON_OUTERMOST, "cut": 0, "lost": shared.PYTHON_CALLER_LOST}


@pytest.mark.parametrize(
    ("native", "python", "end", "woven"),
    [
        ("add L sort L main", "f KEY g MAIN", "whole", "add f KEY sort g MAIN main"),
        ("add L sort ?", "f KEY g MAIN", "whole", "add f KEY sort g MAIN ?"),
        ("add L sort ...", "f KEY g MAIN", "whole", "add f KEY sort g MAIN ..."),
        ("add ?", "f KEY g MAIN", "whole", "add f KEY g MAIN ?"),
        ("L sort L main", "g MAIN", "whole", "L sort g MAIN main"),
        ("add L main", "f KEY g MAIN", "whole", "add f KEY g MAIN main"),
        ("add main", "f MAIN", "whole", "add main f MAIN"),
        ("add L sort L main", "f KEY", "cut", "add f KEY ..."),
        ("add L sort L main", "f KEY g", "cut", "add f KEY sort g ..."),
        ("add L sort ...", "f KEY g", "cut", "add f KEY sort g ..."),
        ("add L sort L main", "f", "lost", "add f ?"),
    ],
)
def test_runs_of_python_frames_take_the_places_of_their_loops(native, python, end, woven):
    frames = [MARKERS.get(name, Frame(name)) for name in native.split()]
    flags = [shared.PYTHON_CALLED_FROM_C * name.isupper() for name in python.split()]
    flags[-1] |= ENDS[end]
    own = [Frame(name, FrameKind.PYTHON) for name in python.split()]
    found = weave(frames, lambda frame: frame.name == "L", own, flags)
    assert [frame.name for frame in found] == [
        MARKERS[name].name if name in MARKERS else name for name in woven.split()
    ]
