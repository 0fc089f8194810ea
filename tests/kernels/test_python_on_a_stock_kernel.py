"""Only the loading: the other programs would take as long again to compile here."""

import contextlib

import pytest

from fleetprof_agent.accounting.meter import Meter
from fleetprof_agent.interpreters.probe import Probe
from fleetprof_agent.sampling.maps import Maps
from fleetprof_agent.sampling.sampler import _macros
from tests.support.waiting import wait_for

pytestmark = pytest.mark.bpf


@pytest.mark.timeout(360)
def test_the_programs_for_cpython_pass_the_verifier():
    with (
        contextlib.closing(Maps()) as maps,
        contextlib.closing(Probe(maps, _macros(), Meter(lambda: (0, 0)))) as probe,
    ):
        probe.load()
        wait_for(lambda: probe.map_bytes or probe.failure, 300, "the compiler")
        assert not probe.failure
