"""The log and the counts of who fetched what, and of who was refused."""

import logging
from collections import Counter as Tally
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from fleetprof.api.profile_request import Denial
from fleetprof.api.reply import Absence
from fleetprof_operator.logs import RationedLog

ANSWERED, FAILED = "Answered", "Failed"
WHOLE, PARTIAL, CUT = "whole", "partial", "cut"
STATUSES = {
    Denial.UNKNOWN: HTTPStatus.NOT_FOUND,
    Denial.INVALID: HTTPStatus.BAD_REQUEST,
    Denial.FORBIDDEN: HTTPStatus.FORBIDDEN,
    Denial.UNPINNED: HTTPStatus.FORBIDDEN,
    Denial.BUSY: HTTPStatus.TOO_MANY_REQUESTS,
    Denial.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}
_PREFIX = "fleetprof_operator_fetch"

Fields = dict[str, object]
"""What is known of a caller. It has `requester` only once the secret has been shown."""

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # A quieter --log-level must not end the record of who read what.


class DeniedError(Exception):
    """The caller is told the message. `detail` is only logged."""

    def __init__(self, reason: Denial, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        self.detail = detail


class Audit:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, help: str, label: str, values: list[str]) -> Counter:
            made = Counter(f"{_PREFIX}{name}", help, [label], registry=registry)
            for value in values:  # A counter that first appears at 1 shows no increase.
                made.labels(value)
            return made

        self._fetches = counter(
            "es", "Fetches that ended: whole, partial or cut.", "outcome", [WHOLE, PARTIAL, CUT]
        )
        self._refusals = counter("_refusals", "Fetches refused.", "reason", [*Denial])
        self._nodes = counter(
            "_nodes", "Nodes in fetches.", "outcome", [ANSWERED, FAILED, *Absence]
        )
        self._removed = counter(
            "_requests_removed",
            "Requests deleted unused: expired or too_many.",
            "cause",
            ["expired", "too_many"],
        )
        self.dropped = counter(
            "_connections_dropped",
            "Connections closed without a secret.",
            "cause",
            ["rate", "room", "slow"],
        )
        self._bytes = Counter(f"{_PREFIX}_bytes", "Bytes of profiles relayed.", registry=registry)
        self.running = Gauge(f"{_PREFIX}es_running", "Fetches under way.", registry=registry)
        self._seconds = Histogram(
            f"{_PREFIX}_seconds", "Time per fetch.", buckets=(1, 5, 30, 120), registry=registry
        )
        self._anonymous = RationedLog(logger, "fetch refused")

    def started(self, who: Fields) -> None:
        logger.info("fetch started", extra=who)

    def ended(self, who: Fields, outcome: str, nodes: Tally[str], size: int, took_s: float) -> None:
        self._fetches.labels(outcome).inc()
        self._bytes.inc(size)
        self._seconds.observe(took_s)
        for name, count in nodes.items():
            self._nodes.labels(name).inc(count)
        figures = {"nodes": dict(nodes), "bytes": size, "seconds": round(took_s, 3)}
        logger.info("fetch ended", extra=who | {"outcome": outcome} | figures)

    def refused(self, who: Fields, denial: DeniedError) -> None:
        """Only anonymous lines are rationed, so a flood can't hide what a user did."""
        reason = denial.reason
        self._refusals.labels(reason).inc()
        fields = who | {"reason": reason, "error": str(denial)}
        if denial.detail:
            fields["detail"] = denial.detail
        if "requester" in who:
            logger.warning("fetch refused", extra=fields)
        else:
            self._anonymous.add(logging.WARNING, reason, fields)

    def removed(self, who: Fields, cause: str) -> None:
        self._removed.labels(cause).inc()
        logger.info("removed an unredeemed request", extra=who | {"cause": cause})
