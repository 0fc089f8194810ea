"""Checks each reading's ledgers, so that a tick which went astray is a drop and not a silence.

The first program counts a tick, and the last its outcome. The kernel may refuse a tail call in
between, and a Stream buffer dies with its CPU, samples and all. Whatever the cause, what does not
add up is counted as missed, and the node reports a problem that says so.
"""

import logging
import math
import time
from dataclasses import replace

from fleetprof.api.reasons import NoticeReason
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.collectors.plan import Reading
from fleetprof_agent.system.problems import Problem

_REPORTED_FOR_S = 600.0
_PROBLEM = Problem(
    NoticeReason.LEDGER_IMBALANCE,
    "Some ticks or blocks were begun in the kernel and never reached the agent, as when the kernel "
    "refuses a tail call. They are counted as missed, and no setting of a policy will help. If it "
    "goes on, restart the agent, and report it with the output of `fleetprof doctor`.",
)

logger = logging.getLogger(__name__)


class BalanceCheck:
    def __init__(self) -> None:
        self._failed_at_s = -math.inf

    @property
    def problems(self) -> list[Problem]:
        return [_PROBLEM] if time.monotonic() - self._failed_at_s < _REPORTED_FOR_S else []

    def settle(self, reading: Reading) -> None:
        """Leaves every ledger in balance."""
        astray = 0
        for kinds in reading.policies.values():
            for ledgers in (each.ledgers for each in kinds.values()):
                for cpu, ledger in ledgers.items():
                    if not ledger.balanced:
                        ledgers[cpu] = _balanced(ledger)
                        astray += ledgers[cpu].missed - ledger.missed
        if astray:
            if not self.problems:
                logger.error("the ledger does not balance", extra={"missed": astray})
            self._failed_at_s = time.monotonic()


def _balanced(ledger: Ledger) -> Ledger:
    """More outcomes than ticks are as wrong as fewer, and show alike."""
    outcomes = ledger.filtered + ledger.short + ledger.thinned + ledger.recorded + ledger.dropped
    astray = abs(ledger.ticks - outcomes)
    return replace(ledger, ticks=outcomes + astray, missed=ledger.missed + astray)
