"""A timer tells for how long the kernel throttled it. That takes a sysctl, and so the guest."""

import time

import pytest

from benchmarks.sampler import bare_sampler
from tests.support.sampling import ON_CPU, plan_of, slot_for
from tests.support.settings import changed

pytestmark = pytest.mark.bpf
HZ, LIMIT_HZ, CPU = 1999, 250, 1


def test_the_time_for_which_a_timer_was_throttled_is_known(workloads):
    plan = plan_of(p=slot_for(workloads.start("app", "split", cpu=CPU).pid, HZ))
    with bare_sampler() as sampler:
        sampler.swap(plan)
        time.sleep(0.5)
        free = sampler.swap(plan).policies["p"][ON_CPU]
        started_ns = time.monotonic_ns()
        with changed("/proc/sys/kernel/perf_event_max_sample_rate", LIMIT_HZ):
            time.sleep(0.5)
        limited_ns = time.monotonic_ns() - started_ns
        throttled = sampler.swap(plan).policies["p"][ON_CPU]
    assert free.throttled_ns[CPU] < 1e9 / HZ
    # At that limit it runs for two periods of the eight between the scheduler's ticks.
    assert 0.2e9 < throttled.throttled_ns[CPU] < limited_ns
