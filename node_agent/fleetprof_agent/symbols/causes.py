"""Why a file's frames have no names, or its stacks stop early, in words for one policy.

The file is the one that the policy's own process maps. Nothing here is remembered by path, so a
file that others map too brings nothing of theirs along.
"""

from fleetprof.api.reasons import StackReason
from fleetprof_agent.process.files import Identity
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.worker.jobs import JobKind, Outcome
from fleetprof_agent.worker.runner import FILE_GONE
from fleetprof_agent.worker.scheduler import Delay, JobScheduler

LATER = "`fleetprof report --symbols` can name them from a copy of the file."
UNOPENED = Problem(
    StackReason.FILE_NOT_HELD,
    "Its file could not be had: the process ended first, or the agent may not open it. If the "
    "process is long-lived, check the agent's capabilities with `fleetprof doctor`.",
)
_WAITING = {
    Delay.NODE_PACE: Problem(
        StackReason.SYMBOLS_DELAYED,
        "It waits its turn to be read, at the pace that the node's ceiling on tax allows. That "
        "passes, and sooner with fewer new binaries among the targets, or a higher --max-node-tax.",
    ),
    Delay.OWN_BUDGET: Problem(
        StackReason.SYMBOLS_OVER_BUDGET,
        "It waits to be read at the pace that this policy's budget allows. That passes, and sooner "
        "with fewer new binaries among the targets, or a higher budget.maxCPUTax.",
    ),
}
NOT_READY = Problem(
    StackReason.SYMBOLS_NOT_READY, "Its symbols were still being read. That passes."
)


def lack_of(
    scheduler: JobScheduler, identity: Identity, kind: JobKind, policy: str, passing: Problem
) -> Problem | Outcome | None:
    """What keeps a job's result away, or the file's own failure. None if nothing is known to."""
    if scheduler.is_waiting(identity, kind):
        return waiting(scheduler, policy, passing)
    failure = scheduler.failure_of(identity, kind)
    if failure and failure.lacks_memory:
        return Problem(
            StackReason.AGENT_MEMORY_LOW,
            f"It was not read, since {failure.problem}. Raise that limit "
            "(in the chart, agent.resources.limits.memory).",
        )
    return UNOPENED if failure is FILE_GONE else failure


def waiting(scheduler: JobScheduler, policy: str, passing: Problem = NOT_READY) -> Problem:
    return _WAITING.get(scheduler.delay_of(policy), passing)


def unreadable(why: str, is_final: bool) -> Problem:
    again = "" if is_final else " It is tried again within a few minutes."
    return Problem(
        StackReason.SYMBOLS_UNREADABLE, f"Its functions have no names: {why}.{again} {LATER}"
    )
