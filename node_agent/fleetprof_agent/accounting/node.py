"""The node's accounts: the time between swaps, and all that profiling cost the node in it.

Each hook counts once, and so does every nanosecond of the agent, its start and fetches included.
Work done once is spread over a whole minute, also where sampling has lasted for less.
"""

import time
from collections import deque
from dataclasses import replace

from fleetprof_agent.accounting.account import Account, total
from fleetprof_agent.accounting.open_interval import SwapPeriod
from fleetprof_agent.collectors.plan import Plan, Reading
from fleetprof_agent.system import host
from fleetprof_agent.system.meter import Meter

WINDOW_S = 60
_WINDOW_NS = WINDOW_S * 1_000_000_000
_SHORTEST_ENTRY_NS = 1_000_000_000


class NodeAccounts:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._agent_time = meter.read()._replace(preparation_ns=0)
        self._accounts: deque[Account] = deque()
        self._agent_accounts: deque[Account] = deque()
        self.last_minute = Account()
        self.overhead_tax = self.preparation_tax = 0.0
        """What the agent took beside the policies' work, spread over a whole minute."""
        self._was_sampling = False
        self._busy_ns = host.read_busy_ns()
        self._wall_start_ns = time.time_ns()
        self.swapped_at_s = time.monotonic()

    @property
    def online_cpus(self) -> int:
        return len(self._busy_ns)

    def enter(self, plan: Plan, reading: Reading, tick_cost_ns: int | None) -> SwapPeriod:
        """`plan` was in force until the swap that gave `reading`."""
        duration_ns = round((reading.swapped_at_s - self.swapped_at_s) * 1e9)
        busy_ns = host.read_busy_ns()
        period = SwapPeriod(
            self._wall_start_ns,
            duration_ns,
            len(plan.cpus or busy_ns),
            {cpu: ns - self._busy_ns[cpu] for cpu, ns in busy_ns.items() if cpu in self._busy_ns},
        )
        self.swapped_at_s, self._busy_ns = reading.swapped_at_s, busy_ns
        self._wall_start_ns = _wall_ns_at(self.swapped_at_s)

        agent_time = self._meter.read()
        spent, self._agent_time = agent_time.since(self._agent_time), agent_time
        if bool(plan.slots) != self._was_sampling:
            # Time without a policy would water down the cost of the first one.
            self._accounts.clear()
        self._was_sampling = bool(plan.slots)
        account = Account(duration_ns, duration_ns * period.cpus, reading.node, agent=spent)
        minute, whole = (_slide(each, account) for each in (self._accounts, self._agent_accounts))
        capacity_ns = max(whole.capacity_ns, _WINDOW_NS * period.cpus)
        self.overhead_tax = whole.agent.fixed_ns / capacity_ns
        self.preparation_tax = whole.agent.preparation_ns / capacity_ns
        spread_ns = round(self.preparation_tax * minute.capacity_ns)
        minute.agent = minute.agent._replace(preparation_ns=spread_ns)
        self.last_minute = minute
        if tick_cost_ns is None:
            return period
        return replace(period, node_tax=min(minute.tax(tick_cost_ns) + self.preparation_tax, 1.0))


def _slide(accounts: deque[Account], latest: Account) -> Account:
    """Returns the total of the last minute."""
    if not accounts or accounts[-1].duration_ns >= _SHORTEST_ENTRY_NS:
        accounts.append(Account())
    accounts[-1].add(latest)
    covered_ns = sum(account.duration_ns for account in accounts)
    while covered_ns - accounts[0].duration_ns >= _WINDOW_NS:
        covered_ns -= accounts.popleft().duration_ns
    return total(accounts)


def _wall_ns_at(monotonic_s: float) -> int:
    """A thread that is held up between the two clocks would leave a gap between intervals."""
    readings = [(time.monotonic(), time.time_ns(), time.monotonic()) for _ in range(3)]
    before_s, wall_ns, _ = min(readings, key=lambda each: each[2] - each[0])
    return wall_ns - round((before_s - monotonic_s) * 1e9)
