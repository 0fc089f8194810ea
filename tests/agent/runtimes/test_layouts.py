"""The offsets, against each version's own headers."""

import subprocess

import pytest

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.cpython import layouts
from tests.support.pythons import python
from tests.support.workloads import built
from tools.pythons import SUPPORTED


def test_each_layout_is_tested():
    assert tuple(f"3.{minor}" for minor in layouts.LAYOUTS) == SUPPORTED


@pytest.mark.parametrize("minor", layouts.LAYOUTS)
def test_offsets_are_those_of_the_headers(minor):
    headers = python(f"3.{minor}").parents[1] / "include" / f"python3.{minor}"
    printed = subprocess.check_output([built("cpython_offsets", "-w", f"-I{headers}")], text=True)
    real = {(name, int(value)) for name, value in map(str.split, printed.splitlines())}
    named = dict(real)

    layout = layouts.LAYOUTS[minor]._asdict()
    assert not any(layout.pop(name) for name in layout.keys() - named.keys())
    debug = layouts.DEBUG_OFFSETS.get(minor, {})
    if debug:
        debug = {
            **debug,
            "version": layouts.DEBUG_VERSION,
            "free_threaded": layouts.DEBUG_FREE_THREADED,
        }
    ours = layout | {f"debug_{name}": offset for name, offset in debug.items()}
    ours |= {name: getattr(shared, f"PYTHON_{name.upper()}") for name in named.keys() - ours.keys()}
    assert real == set(ours.items())
