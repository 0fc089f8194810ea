import random

from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.collectors.oncpu.missed import estimate_missed

SECOND_NS = 1_000_000_000


def test_the_targets_share_of_a_large_shortfall_is_missed():
    ledgers = {0: Ledger(4000, 3000, 1000), 1: Ledger(10_000, 0, 10_000)}
    busy = {0: 10 * SECOND_NS, 1: 10 * SECOND_NS}
    assert estimate_missed(ledgers, busy, 10 * SECOND_NS, 1000) == {0: Ledger(1500, missed=1500)}


def test_a_busy_cpu_with_no_timer_is_judged_by_the_others():
    busy = {0: 10 * SECOND_NS, 1: 10 * SECOND_NS}
    missed = estimate_missed({0: Ledger(190, 95, 95)}, busy, 10 * SECOND_NS, 19)
    assert missed == {1: Ledger(95, missed=95)}


def test_sampling_noise_is_never_taken_for_a_loss():
    rng = random.Random(1)

    def hits(looks, load):
        return sum(rng.random() < load for _ in range(looks))

    for _ in range(2000):
        hz, seconds, load = rng.choice([1, 19, 97]), rng.choice([1, 10]), rng.random()
        ticks, busy_ns = hits(hz * seconds, load), hits(100 * seconds, load) * SECOND_NS // 100
        ledgers = {0: Ledger(ticks, 0, ticks)}
        assert not estimate_missed(ledgers, {0: busy_ns}, seconds * SECOND_NS, hz)


def test_a_throttled_timer_is_believed_however_small_the_loss():
    busy, throttled = {0: 10 * SECOND_NS, 1: 5 * SECOND_NS}, dict.fromkeys((0, 1), SECOND_NS // 50)
    ledgers = {0: Ledger(9980, 0, 9980), 1: Ledger(4990, 2495, 2495)}
    assert not estimate_missed(ledgers, busy, 10 * SECOND_NS, 1000)
    missed = estimate_missed(ledgers, busy, 10 * SECOND_NS, 1000, throttled)
    assert missed == {0: Ledger(20, missed=20), 1: Ledger(5, missed=5)}
