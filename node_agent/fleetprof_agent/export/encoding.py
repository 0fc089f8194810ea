"""Turns intervals into requests that a receiver will take.

A request holds one profile. Pyroscope writes a request's profiles one by one and then fails all of
it for one, so with more a retry would send again what it has.

A series that is too large is halved until its parts fit. Part 1 is the whole, and the halves of
part N are 2N and 2N + 1. They are cut in the order of their stacks, so a part is the same whether
its interval comes from the writer or from the store, and whatever the limits are by then.
"""

import hashlib
import importlib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, cast

import zstandard

from fleetprof.profiles.labels import EXPORT
from fleetprof.profiles.model import Interval, totals_by
from fleetprof_agent.export.series import Entry, Origin, Owner, Series, SeriesLabels, series_of

_GZIP = 16 + zlib.MAX_WBITS
_MILLISECOND_NS = 10**6
_MS_FOR_A_PORTION = 2048
_OVERHEAD_BYTES = 512
_WHOLE = 1

Settled = Mapping[int, int]
"""By part, a bit for each of a file's series of which that part is done with."""


class Encoded(NamedTuple):
    body: bytes
    size: int
    """As the receiver's limit counts it, which is unpacked."""


class _Encoder(Protocol):
    def labels(self, origin: Origin, owner: Owner) -> SeriesLabels: ...

    def encode(self, origin: Origin, series: Series, id: bytes) -> Encoded: ...


class Format(NamedTuple):
    """Destinations that agree in this share their requests."""

    encoder: str
    """The module's name, so that only those in use are loaded."""
    compression: str
    max_bytes: int
    max_samples: int
    cluster: str
    node: str

    def load_encoder(self) -> _Encoder:
        return cast(_Encoder, importlib.import_module(f"{__package__}.{self.encoder}"))


class Request(NamedTuple):
    series: int
    """Its place among those of its file."""
    part: int
    start_ns: int
    body: bytes | None
    """None for one stack that is over the limit alone."""

    @property
    def size(self) -> int:
        """In memory."""
        return len(self.body or b"") + _OVERHEAD_BYTES


def requests(
    format: Format,
    policy: str,
    intervals: Iterable[Interval],
    settled: Settled,
    losses_ns: Sequence[int],
) -> Iterator[Request]:
    """All of one file's but those that are settled. Raises BadInputError.

    A large merged interval comes in several portions, all with its start. The first interval that
    starts after one of `losses_ns` is lossy.
    """
    encoder, number = format.load_encoder(), 0
    portions: Counter[int] = Counter()
    for interval in intervals:
        start_ns = interval.start_ns
        since_ns = max((each for each in portions if each < start_ns), default=0)
        is_lossy = bool(interval.ledger.dropped) or any(since_ns < n < start_ns for n in losses_ns)
        ceded = totals_by(interval.counts, EXPORT)[""]
        origin = Origin(format.cluster, format.node, policy, interval, ceded, is_lossy)
        origin = _later(origin, _MS_FOR_A_PORTION * portions[start_ns])
        portions[start_ns] += 1
        for series in series_of(origin, encoder.labels):
            done = {part for part, bits in settled.items() if bits >> number & 1}
            for part, body in _bodies(format, origin, series, done):
                yield Request(number, part, start_ns, body)
            number += 1


def _bodies(
    format: Format, origin: Origin, series: Series, done: set[int]
) -> Iterator[tuple[int, bytes | None]]:
    encode = format.load_encoder().encode
    begun = {part >> up for part in done for up in range(1, part.bit_length())}
    # With each part, how large it is thought to be. Half of a series is no less than half its size.
    left = [(_WHOLE, series.entries, 0)]
    while left:
        part, entries, size = left.pop()
        if part in done:
            continue
        can_halve = len(entries) > 1 or len(entries[0].events) > 1
        must_halve = part in begun or len(entries) > format.max_samples or size > format.max_bytes
        if not (can_halve and must_halve):
            # Whichever part begins the series keeps the interval's start.
            own = _later(origin, 0 if part.bit_count() == 1 else part)
            body, size = encode(own, Series(series.labels, entries), _id(own, series.labels))
            if size <= format.max_bytes:
                yield part, _compressed(body, format.compression)
                continue
        if can_halve:
            first, second = _halves(entries if part != _WHOLE else sorted(entries, key=_in_order))
            left += (2 * part + 1, second, size // 2), (2 * part, first, size // 2)
        else:
            yield part, None


def _in_order(entry: Entry) -> tuple[object, ...]:
    """A cursor names the parts that were sent, so every release must halve a series alike."""
    labels = entry.stack.labels
    return entry.stack.process, entry.stack.frames, labels.names, tuple(map(str, labels.values))


def _halves(entries: Sequence[Entry]) -> tuple[Sequence[Entry], Sequence[Entry]]:
    if len(entries) > 1:
        return entries[: len(entries) // 2], entries[len(entries) // 2 :]
    stack, events = entries[0].stack, sorted(entries[0].events)
    first, second = (
        Entry(stack, sum(each[2] if each[2:] else 1 for each in half), half)  # Weights, if any.
        for half in (events[: len(events) // 2], events[len(events) // 2 :])
    )
    return [first], [second]


def _later(origin: Origin, by_ms: int) -> Origin:
    """Pyroscope keeps one profile for a set of labels and a millisecond, so no parts share one."""
    if not by_ms:
        return origin
    interval = origin.interval
    # In an interval with fewer milliseconds than parts, they differ at least in nanoseconds.
    laps, ms = divmod(by_ms, max(interval.duration_ns // _MILLISECOND_NS, 1))
    later_ns = ms * _MILLISECOND_NS + laps
    start_ns, duration_ns = interval.start_ns + later_ns, max(interval.duration_ns - later_ns, 1)
    later = replace(interval, start_ns=start_ns, duration_ns=duration_ns)
    return origin._replace(interval=later, has_ledger=False)


def _id(origin: Origin, labels: SeriesLabels) -> bytes:
    """The same if it is sent again after a restart, so that a receiver can tell."""
    identity = ascii((labels, origin.interval.kind.value, origin.interval.start_ns))
    return hashlib.blake2b(identity.encode(), digest_size=16).digest()


def _compressed(body: bytes, compression: str) -> bytes:
    if compression == "zstd":
        # The result keeps the memory that was set aside for it, which the backlog would not count.
        return bytes(memoryview(zstandard.compress(body, 1)))
    return zlib.compress(body, 1, _GZIP) if compression == "gzip" else body
