"""Throttling for OffCPU, which has no rate to lower: it looks at one block in N.

So that the same throttle and ceiling serve, looking at every block counts as the ladder's top rate.
The hook's work on every switch is overhead, since no thinning saves it.
"""

from fleetprof.verdict.figures import MIN_SLOWDOWN_CPU_NS
from fleetprof_agent.accounting.account import Account
from fleetprof_agent.budgets.ladder import LADDER_HZ
from fleetprof_agent.budgets.load import Load
from fleetprof_agent.budgets.throttle import Cap

EVERY_BLOCK_HZ = LADDER_HZ[-1]


def one_in(cap: Cap | None) -> int:
    return -(-EVERY_BLOCK_HZ // cap.frequency_hz) if cap else 1


def block_load_of(interval: Account, window: Account) -> Load:
    blocks, rate_hz = interval.blocks, EVERY_BLOCK_HZ / interval.blocks.one_in
    work_ns = interval.agent.work_ns - interval.on_cpu_work_ns
    load = Load(
        own_per_hz=(blocks.sample_ns + work_ns) / interval.capacity_ns / rate_hz,
        fixed=window.agent.fixed_ns / window.capacity_ns + blocks.filter_ns / interval.capacity_ns,
    )
    for each in (blocks, window.blocks):
        if each.target_cpu_ns >= MIN_SLOWDOWN_CPU_NS:
            # The targets' CPU time includes what is about to be thinned away.
            own_ns = max(each.target_cpu_ns - each.sample_ns, 1)
            return load._replace(
                slowdown_per_hz=each.sample_ns / own_ns / rate_hz,
                fixed_slowdown=each.filter_on_targets_ns / own_ns,
            )
    return load


def beside(load: Load, other: Load, other_hz: int, budgets: tuple[float, float]) -> Load:
    """One kind's load in a policy that takes both: what the other may use is overhead to it.

    Each may use half of the room, and whatever the other leaves at its full rate.
    """
    fixed = max(load.fixed, other.fixed)
    fixed_slowdown = max(load.fixed_slowdown, other.fixed_slowdown)
    tax = other_hz * (other.timer_per_hz + other.own_per_hz)
    return load._replace(
        fixed=fixed + min(tax, max(budgets[0] - fixed, 0) / 2),
        fixed_slowdown=fixed_slowdown
        + min(other_hz * other.slowdown_per_hz, max(budgets[1] - fixed_slowdown, 0) / 2),
    )
