"""How readings become a cost. The readings are scripted; benchmarks/tax.py checks real ones."""

import itertools

import pytest

from fleetprof_agent.collectors.oncpu import calibration as module
from fleetprof_agent.collectors.oncpu.calibration import Calibration

NO_LIMIT = 75_000


class Machine:
    def __init__(self, *costs_ns):
        self.costs_ns, self.rates_hz = itertools.cycle(costs_ns), []

    def __call__(self, rate_hz, readings):
        self.rates_hz.append(rate_hz)
        return list(itertools.islice(self.costs_ns, readings))


def started(machine):
    calibration = Calibration(machine)
    calibration.follow(997, NO_LIMIT)
    return calibration


def test_stray_readings_do_not_move_the_cost():
    machine = Machine(8000, 8000, 8000, 8000, 90_000)
    calibration = started(machine)
    machine.costs_ns = itertools.repeat(90_000)
    calibration.refresh(NO_LIMIT)
    assert (calibration.tick_cost_ns, calibration.problem) == (8000, None)


def test_the_cost_follows_a_drift():
    machine = Machine(8000)
    calibration = started(machine)
    machine.costs_ns = itertools.repeat(12_000)
    for _ in range(12):
        calibration.refresh(NO_LIMIT)
    assert calibration.tick_cost_ns == 12_000


def test_with_no_clean_reading_the_cost_is_unknown_until_there_are_some():
    machine = Machine()
    calibration = started(machine)
    assert calibration.tick_cost_ns is None
    assert "the tax is unknown" in calibration.problem.message

    machine.costs_ns = itertools.repeat(8000)
    for _ in range(3):
        calibration.refresh(NO_LIMIT)
    assert (calibration.tick_cost_ns, calibration.problem) == (8000, None)


def test_readings_that_stop_or_disagree_are_said():
    machine = Machine(8000)
    calibration = started(machine)
    machine.costs_ns = iter(())
    for _ in range(5):
        calibration.refresh(NO_LIMIT)
    assert calibration.tick_cost_ns == 8000
    assert "an old one" in calibration.problem.message

    machine.costs_ns = itertools.cycle([2000, 30_000])
    for _ in range(6):
        calibration.refresh(NO_LIMIT)
    assert "may be off" in calibration.problem.message


def test_it_starts_afresh_only_when_the_timers_change_much(monkeypatch):
    monkeypatch.setattr(module, "_SHORTEST_BURST_GAP_S", 0)
    machine = Machine(10_000)
    calibration = started(machine)
    machine.costs_ns = itertools.repeat(7000)
    calibration.follow(1499, NO_LIMIT)
    assert calibration.tick_cost_ns == 10_000
    calibration.follow(9973, NO_LIMIT)
    assert calibration.tick_cost_ns == 7000


def test_once_settled_it_reads_again_only_after_many_ticks(monkeypatch):
    monkeypatch.setattr(module, "_SHORTEST_GAP_S", 0)
    calibration = started(Machine(8000))
    while calibration.is_due:
        calibration.refresh(NO_LIMIT)
    calibration.count_ticks(380)
    assert not calibration.is_due
    calibration.count_ticks(5000)
    assert calibration.is_due


def test_dear_interrupts_and_the_kernels_limit_lower_its_own_rate():
    slow = Machine(100_000)
    started(slow)
    assert slow.rates_hz[-1] == 2500
    limited = Machine(8000)
    Calibration(limited).follow(19, 600)
    assert set(limited.rates_hz) == {600}


class BusyMachine(Machine):
    """The long spins of a low rate never fit between its other tasks."""

    def __call__(self, rate_hz, readings):
        return super().__call__(rate_hz, readings) if rate_hz > 4000 else []


@pytest.mark.parametrize("stray_at", [0, 12])
def test_on_a_busy_node_one_stray_reading_does_not_end_the_readings(stray_at):
    machine = BusyMachine(*[8000] * stray_at, 200_000, *[8000] * 100)
    calibration = started(machine)
    for _ in range(8):
        calibration.refresh(NO_LIMIT)
    assert (calibration.tick_cost_ns, calibration.problem) == (8000, None)


def test_a_first_burst_that_disagrees_with_itself_is_followed_by_more():
    calibration = started(Machine(*[4000, 8000, 16_000] * 4, *[8000] * 100))
    assert (calibration.tick_cost_ns, calibration.problem) == (8000, None)


def test_while_it_is_noisy_it_reads_at_every_chance(monkeypatch):
    monkeypatch.setattr(module, "_SHORTEST_GAP_S", 0)
    machine = Machine(8000)
    calibration = started(machine)
    machine.costs_ns = itertools.cycle([2000, 30_000])
    for _ in range(24):
        calibration.refresh(NO_LIMIT)
    assert calibration.problem

    machine.costs_ns = itertools.repeat(8000)
    while calibration.is_due:
        calibration.refresh(NO_LIMIT)
    assert calibration.problem is None
