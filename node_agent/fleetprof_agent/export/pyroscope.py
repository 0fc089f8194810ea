"""Encodes a series as Pyroscope's push.v1.PushRequest: its labels and a pprof file."""

import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fleetprof.profiles import pprof_writer
from fleetprof.profiles.labels import POD_LABELS
from fleetprof.profiles.model import Profile
from fleetprof_agent.export.encoding import Encoded
from fleetprof_agent.export.series import Entry, Origin, Owner, Series, SeriesLabels, label_name
from fleetprof_agent.export.wire import field

_SERIES = 1  # of PushRequest
_LABELS, _SAMPLES = 1, 2  # of RawProfileSeries
_NAME, _VALUE = 1, 2  # of LabelPair
_RAW_PROFILE, _ID = 1, 2  # of RawSample


def labels(origin: Origin, owner: Owner) -> SeriesLabels:
    return tuple(sorted((name, value) for name, value in _labels(origin, owner) if value))


def encode(origin: Origin, series: Series, id: bytes) -> Encoded:
    pprof = _pprof(origin, series.entries)
    growth = max(int.from_bytes(pprof[-4:], "little") - len(pprof), 0)  # gzip's own count
    pairs = b"".join(
        field(_LABELS, field(_NAME, name.encode()) + field(_VALUE, value.encode()))
        for name, value in series.labels
    )
    sample = field(_RAW_PROFILE, pprof) + field(_ID, str(uuid.UUID(bytes=id)).encode())
    body = field(_SERIES, pairs + field(_SAMPLES, sample))
    return Encoded(body, len(body) + growth)


def _pprof(origin: Origin, entries: Sequence[Entry]) -> bytes:
    """A file like any of ours, so its ledger counts the other owners' samples as filtered."""
    counts = Counter({stack: value for stack, value, _ in entries})
    ledger = origin.interval.ledger
    if origin.interval.kind.type.is_periodic:
        own = counts.total()
        ledger = replace(ledger, recorded=own, filtered=ledger.filtered + ledger.recorded - own)
    interval = replace(origin.interval, ledger=ledger, counts=counts, timeline={}, at_risk=None)
    return pprof_writer.encode(Profile(origin.policy, origin.node, [interval]))


def _labels(origin: Origin, owner: Owner) -> Iterator[tuple[str, str]]:
    interval = origin.interval
    yield "__name__", interval.kind.type.series_name
    yield "service_name", owner.service
    yield "cluster", origin.cluster
    yield "node", origin.node
    yield "policy", origin.policy
    # Pyroscope keeps no comments, so what matters most of the ledger and the rate is said here.
    yield "lossy", "true" if origin.is_lossy else ""
    yield "frequency_hz", str(interval.frequency_hz or "")
    of_pod = zip(POD_LABELS, owner.pod or (), strict=False)
    yield from (each for each in of_pod if each[0] != "namespace_uid")
    for key, value in owner.labels:
        yield label_name(key), value
