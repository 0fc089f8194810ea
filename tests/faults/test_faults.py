"""Faults at seeded moments, on the real API server, operator, agent and kernel: docs/faults.md."""

import os

import pytest

from tests.faults.schedule import schedule
from tests.faults.trial import play

pytestmark = [pytest.mark.bpf, pytest.mark.cluster, pytest.mark.shares, pytest.mark.timeout(900)]

SHORT_SEED = 18
SEEDS = [int(each) for each in os.environ.get("FLEETPROF_FAULT_SEEDS", "2 3 4 5 6 7").split()]


def holds(seed, laps):
    faults = schedule(seed, laps)
    print(f"seed {seed}", *faults, sep="\n")
    history, wrong = play(faults)
    assert not wrong, "\n".join([f"with seed {seed}:", *(each[:3000] for each in wrong[:20])])
    return history


def test_each_fault_once():
    holds(SHORT_SEED, laps=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_each_fault_three_times(seed):
    holds(seed, laps=3)
