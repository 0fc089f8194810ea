"""Cuts a report down to what may be kept in memory and copied into status.

Its notices quote paths and names that a profiled process chose, and the agent may be faulty.
"""

import math
import re
from dataclasses import asdict

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from fleetprof.api import agent_pb2
from fleetprof.api.reasons import ReadyReason
from fleetprof.api.units import PERCENT_PATTERN
from fleetprof.verdict.figures import ledger_of, storable
from fleetprof.verdict.quality import MAX_CULPRITS, MAX_STOP_CAUSES

MAX_POLICIES = 768
"""Tenants' running, suspended and expired ones, and the cluster's."""
MAX_CPUS = 8192
MAX_LEDGERS = 32 * 1024
MAX_NOTICES = 8
MAX_FEATURES = 32
MAX_MESSAGE = 400
MAX_WORD = 64
MAX_PATH = 160

_REASON = re.compile(r"[A-Za-z][A-Za-z0-9]{0,63}")
_MAX_COUNT = 2**31 - 1
_PERCENT = re.compile(PERCENT_PATTERN)
_OLDEST_BREACH_S = 10 * 365 * 86400


def clip(text: str, length: int) -> str:
    """At most `length` characters, none of which can steer a terminal."""
    if len(text) > length:
        text = f"{text[: length - 3]}..."
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def bounded(report: agent_pb2.Report) -> agent_pb2.Report:
    """Cut the report in place, and return it. Its memory is not given back: keep only copies."""
    report.DiscardUnknownFields()
    host = report.host
    host.kernel = clip(host.kernel, MAX_WORD)
    host.architecture = clip(host.architecture, MAX_WORD)
    host.features[:] = [clip(feature, MAX_WORD) for feature in host.features[:MAX_FEATURES]]
    _bound_notices(host.problems)
    if not 0 <= host.max_tax <= 1:
        host.max_tax = 0
    if report.HasField("total"):
        del report.total.cpus[:]
        report.total.ClearField("quality")
        if not _has_an_age(report.total):
            report.ClearField("total")

    del report.policies[MAX_POLICIES:]
    ledgers_left = MAX_LEDGERS
    for policy in report.policies:
        if len(policy.uid) > MAX_WORD:
            policy.uid = ""
        if policy.state and not _REASON.fullmatch(policy.state):
            policy.state = ""
        if policy.targets > _MAX_COUNT:
            policy.targets = _MAX_COUNT
        _bound_notices(policy.notices)
        if policy.HasField("export"):
            _bound_words(policy.export)
        _bound_breaches(policy)
        _bound_quality(policy.measurement.quality)
        cpus = len(policy.measurement.cpus)
        # Half a ledger could hide drops, so one that is too long counts as no measurement.
        if cpus > min(MAX_CPUS, ledgers_left) or not _has_an_age(policy.measurement):
            policy.ClearField("measurement")
        else:
            ledgers_left -= cpus
    return report


def _has_an_age(measurement: agent_pb2.Measurement) -> bool:
    """A negative age would keep a measurement fresh for longer. Allow for rounding only."""
    return -1 < measurement.age_s < math.inf


def _bound_breaches(policy: agent_pb2.PolicyReport) -> None:
    restraint = policy.restraint
    if restraint.cause and not _REASON.fullmatch(restraint.cause):
        restraint.cause = ReadyReason.UNSPECIFIED
    if restraint.HasField("suspended_for"):
        _bound_breach(restraint.suspended_for)
    if policy.HasField("last_breach"):
        last = policy.last_breach
        # Without an age it has no time, and would pass for one of this very moment.
        if last.HasField("measurement") and -1 < last.measurement.age_s < _OLDEST_BREACH_S:
            _bound_breach(last)
        else:
            policy.ClearField("last_breach")


def _bound_breach(breach: agent_pb2.Breach) -> None:
    if not _REASON.fullmatch(breach.reason):
        breach.reason = ReadyReason.UNSPECIFIED
    if not _PERCENT.fullmatch(breach.budget):
        breach.budget = ""
    if breach.measurement.HasField("quality"):
        breach.measurement.ClearField("quality")
    cpus = breach.measurement.cpus
    if len(cpus) > 1:
        counts = asdict(ledger_of(breach.measurement))
        del cpus[:]
        cpus.add(**{name: storable(count) for name, count in counts.items()})


def _bound_quality(quality: agent_pb2.Quality) -> None:
    if quality.stops:
        del quality.stops[MAX_STOP_CAUSES:]
    if quality.culprits:
        del quality.culprits[MAX_CULPRITS:]
    for stop in quality.stops:
        if not _REASON.fullmatch(stop.cause):
            stop.cause = ReadyReason.UNSPECIFIED
    for culprit in quality.culprits:
        if not _REASON.fullmatch(culprit.reason):
            culprit.reason = ReadyReason.UNSPECIFIED
        culprit.binary = clip(culprit.binary, MAX_PATH)
        culprit.message = clip(culprit.message, MAX_MESSAGE)


def _bound_notices(notices: RepeatedCompositeFieldContainer[agent_pb2.Notice]) -> None:
    if not notices:
        return
    del notices[MAX_NOTICES:]
    for notice in notices:
        _bound_words(notice)


def _bound_words(words: agent_pb2.Notice | agent_pb2.Export) -> None:
    if not _REASON.fullmatch(words.reason):
        words.reason = ReadyReason.UNSPECIFIED
    words.message = clip(words.message, MAX_MESSAGE)
