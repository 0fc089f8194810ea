"""Faults at seeded moments, on the real API server, operator, agent and kernel."""

import os

import pytest

from tests.faults.schedule import Fault, schedule
from tests.faults.trial import play

pytestmark = [pytest.mark.bpf, pytest.mark.cluster, pytest.mark.shares, pytest.mark.timeout(1200)]

SHORT_SEED = 18
SEEDS = [int(each) for each in os.environ.get("FLEETPROF_FAULT_SEEDS", "2 3 4 5 6 7").split()]


def holds(faults, name):
    print(name, *faults, sep="\n")
    history, wrong = play(faults)
    assert not wrong, "\n".join([f"with {name}:", *(each[:3000] for each in wrong[:20])])
    return history


def test_each_fault_once():
    holds(schedule(SHORT_SEED, laps=1), f"seed {SHORT_SEED}")


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_each_fault_three_times(seed):
    holds(schedule(seed, laps=3), f"seed {seed}")


OVERLAPS = {
    # The dead agent's last reports arrive long after they were sent.
    "death-in-a-partition": [Fault(3, "partition", 12, 0), Fault(6, "kill_agent", 30, 0)],
    "death-on-a-full-disk": [Fault(3, "fill_disk", 16, 0), Fault(10, "kill_agent", 4, 1)],
    "death-with-a-wrong-clock": [Fault(3, "wrong_clock", 4, 1), Fault(5, "kill_agent", 8, 0)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OVERLAPS)
def test_faults_that_seldom_meet_by_chance(name):
    holds(OVERLAPS[name], name)
