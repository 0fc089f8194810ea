from fractions import Fraction

import pytest

from fleetprof.api.rates import is_prime, worst_beat
from fleetprof.verdict.aliasing import aliasing_risk
from fleetprof_client.manifests.validation import describe_spec
from tests.support.verdicts import spec_of


@pytest.mark.parametrize(
    ("rate", "prime"),
    [
        (1, 7),
        (5, 7),
        (10, 11),
        (20, 19),
        (50, 47),
        (60, 59),
        (100, 101),
        (1000, 997),
        (10000, 9973),
    ],
)
def test_a_round_rate_is_a_risk_and_the_nearest_prime_is_named(rate, prime):
    verdict = aliasing_risk(rate)
    assert (verdict.status, verdict.reason) == ("True", "RoundFrequency")
    assert verdict.message.endswith(f"sampling.frequencyHz: {prime}.")
    assert (
        f"; {prime} Hz does not"
        in describe_spec(spec_of(sampling={"frequencyHz": rate}))["warning"]
    )


def test_every_prime_from_seven_and_the_customary_odd_rates_are_fine():
    primes = list(filter(is_prime, range(7, 10_001)))
    assert len(primes) == 1229 - 3
    assert {aliasing_risk(rate).status for rate in (*primes, 49, 99, 999)} == {"False"}
    assert "warning" not in describe_spec(spec_of())


@pytest.mark.parametrize("rate", [1, 20, 64, 120, 500, 1500, 4000])
def test_the_points_are_those_that_two_seconds_of_ticks_really_fall_on(rate):
    beat = worst_beat(rate)
    phases = {Fraction(tick, rate) % Fraction(1, beat.timer_hz) for tick in range(2 * rate)}
    assert len(phases) == beat.points
