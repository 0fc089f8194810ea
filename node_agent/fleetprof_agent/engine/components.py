"""Makes the agent's long-lived parts, connects them, and closes them in the right order."""

import contextlib
from collections.abc import Callable

from fleetprof_agent.accounting.debt import Debt
from fleetprof_agent.accounting.node import NodeAccounts
from fleetprof_agent.accounting.policy import PolicyAccounts
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.budgets.node import NodeBudget
from fleetprof_agent.budgets.preparation import PreparationPace
from fleetprof_agent.collectors.sampler import Sampler
from fleetprof_agent.engine.intervals import Intervals
from fleetprof_agent.engine.kernel import Kernel
from fleetprof_agent.engine.options import Options
from fleetprof_agent.engine.run import Run
from fleetprof_agent.pipeline.parts import OpenParts
from fleetprof_agent.pipeline.writer import Sink, Writer
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.runtimes.head_start import HeadStart
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.system import host
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.targets.members import members_of
from fleetprof_agent.targets.resolver import Resolved, Resolver
from fleetprof_agent.targets.tracker import TargetTracker
from fleetprof_agent.worker.scheduler import JobScheduler


class Components:
    """`wake` is called from the writer's thread after each part of a profile.

    `listen` is given the descriptors that become readable when the sampler wants draining.
    """

    def __init__(
        self,
        options: Options,
        sink: Sink,
        wake: Callable[[], None],
        listen: Callable[[int], None],
    ) -> None:
        self.options = options
        binaries = BinaryCache()
        cpus = len(host.read_busy_ns())
        pace = PreparationPace(options.max_node_tax, cpus, options.preparation_pace)
        scheduler = JobScheduler(binaries, pace, options.disk_cache)
        self.meter = Meter(lambda: (scheduler.cpu_ns, scheduler.worker_cpu_ns))
        self._wake = wake
        self._runtimes = runtimes = Runtimes(scheduler, self.meter)
        symbolizer = Symbolizer(scheduler, runtimes, options.debug_sources)
        self.resolver = Resolver(options.cgroup_root, options.speaks_for_node)
        self.tracker = TargetTracker(self.resolver, options.pod_feed, options.excluded_namespaces)
        names = self.tracker.pods.names
        scheduler.namespace_of = names.namespace_of
        self.exporter = options.export.start(self.meter, names) if options.export else None
        targeted = self.tracker.targeted.since
        self.writer = Writer(
            symbolizer, self.meter, sink, wake, names.pod_of, self.exporter, targeted=targeted
        )
        map_bytes = options.max_map_bytes
        self.kernel = Kernel(
            lambda: Sampler(scheduler, runtimes, self.meter, listen, map_bytes),
            self.meter,
            map_bytes,
        )
        self.accounts = NodeAccounts(self.meter)
        self.budget = NodeBudget(options.max_node_tax, self.accounts, pace)

    def new_run(self, policy: AssignedPolicy) -> Run:
        debt = Debt(self.budget.max_tax, self.accounts.online_cpus)
        accounts = PolicyAccounts(policy.uid, self.meter, debt)
        parts = OpenParts(policy.uid, policy.full_name, self.writer)
        return Run(policy, Intervals(accounts, parts, self.meter), self.budget)

    def head_start(self, uid: str, targets: Resolved) -> HeadStart:
        members = members_of(targets, self.resolver.tree, self.resolver.root)
        files = self.options.command_files
        return HeadStart(self._runtimes, self.meter, uid, members, files, self._wake)

    def close(self, symbol_wait_s: float) -> None:
        with contextlib.ExitStack() as in_reverse:
            if self.exporter:
                in_reverse.callback(self.exporter.close)
            in_reverse.callback(self.kernel.close)
            in_reverse.callback(self.writer.close, symbol_wait_s)
            in_reverse.callback(self.tracker.close)
