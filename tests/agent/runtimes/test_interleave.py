"""Stacks are written leaf first: L is the loop, and a capital is a Python frame that C called."""

import pytest

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.interleave import place_runs
from fleetprof_agent.runtimes.registry import merge

MARKERS = {"...": TRUNCATED, "?": INCOMPLETE}
ENDS = {"whole": shared.RUNTIME_OUTERMOST, "cut": 0, "lost": shared.RUNTIME_CALLER_LOST}


@pytest.mark.parametrize(
    ("native", "python", "end", "expected"),
    [
        ("add L sort L main", "f KEY g MAIN", "whole", "add f KEY sort g MAIN main"),
        ("add L sort ?", "f KEY g MAIN", "whole", "add f KEY sort g MAIN ?"),
        ("add L sort ...", "f KEY g MAIN", "whole", "add f KEY sort g MAIN ..."),
        ("add ?", "f KEY g MAIN", "whole", "add f KEY g MAIN ?"),
        ("L sort L main", "g MAIN", "whole", "L sort g MAIN main"),
        ("L sort L ?", "g MAIN", "whole", "L sort g MAIN ?"),
        ("add L main", "f KEY g MAIN", "whole", "add f KEY g MAIN main"),
        ("add main", "f MAIN", "whole", "add main f MAIN"),
        ("add L sort L main", "f KEY", "cut", "add f KEY ..."),
        ("add L sort L main", "f KEY g", "cut", "add f KEY sort g ..."),
        ("add L sort ...", "f KEY g", "cut", "add f KEY sort g ..."),
        ("add L sort L main", "f", "lost", "add f ?"),
    ],
)
def test_runs_of_python_frames_take_the_places_of_their_loops(native, python, end, expected):
    frames = [MARKERS.get(name, Frame(name)) for name in native.split()]
    flags = [shared.RUNTIME_CALLED_FROM_C * name.isupper() for name in python.split()]
    flags[-1] |= ENDS[end]
    own = [[Frame(name, FrameKind.PYTHON)] for name in python.split()]
    marker = frames.pop() if frames[-1].kind is FrameKind.MARKER else None
    loops = [at for at, frame in enumerate(frames) if frame.name == "L"]
    found = merge(frames, marker, [place_runs(loops, len(frames), not marker, own, flags)])
    assert [frame.name for frame in found] == [
        MARKERS[name].name if name in MARKERS else name for name in expected.split()
    ]
