"""Reads back from the store what a destination lacks, and counts what has left the store unsent.

One thread serves all destinations, with one child process at a time. No policy causes this work,
so it is in the node's tax alone, and is held to a hundredth of the node.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from fleetprof.profiles import packed
from fleetprof_agent.export import coverage, paced_child
from fleetprof_agent.export.answers import Failure, Reason
from fleetprof_agent.export.backlog import Batch
from fleetprof_agent.export.batches import Format
from fleetprof_agent.export.cursor import Claim, Key, Span
from fleetprof_agent.export.sender import Sender
from fleetprof_agent.export.worker import File, Job, Result
from fleetprof_agent.store.folders import Source
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.pacing import Pace
from fleetprof_agent.system.recent import remember

_SHARE_OF_NODE, _BURST_S = 0.01, 2.0
_LOOK_EVERY_S = 30.0
_MAX_FILES_A_ROUND = 256

logger = logging.getLogger(__name__)


def sources_of(store: ProfileStore, key: Key) -> list[Source]:
    """Without those of another release, which after a rollback has sent its own."""
    return [each for each in store.sources(*key) if each.stored.suffix == packed.SUFFIX]


class CatchUp:
    def __init__(self, store: ProfileStore, meter: Meter, is_in_use: Callable[[str], bool]) -> None:
        """`is_in_use` tells whether a policy may store more that is to be sent."""
        self._store, self._meter, self._is_in_use = store, meter, is_in_use
        self._pace = Pace(_SHARE_OF_NODE * (os.cpu_count() or 1), _BURST_S)
        self._charged_ns = 0
        self._counted: dict[tuple[Sender, Key, int], None] = {}
        self._news, self._stopping = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, senders: Sequence[tuple[Sender, Format]]) -> None:
        self._thread = threading.Thread(
            target=self._main, args=[senders], name="export-catch-up", daemon=True
        )
        self._thread.start()

    def wake(self) -> None:
        self._news.set()

    def stop(self, patience_s: float) -> None:
        self._stopping.set()
        self._news.set()
        if self._thread:
            self._thread.join(patience_s)

    def _main(self, senders: Sequence[tuple[Sender, Format]]) -> None:
        while not self._stopping.is_set():
            self._news.clear()
            for sender, format in senders:
                began_ns = time.thread_time_ns()
                try:
                    with self._meter.preparing():
                        self._serve(sender, format)
                except Exception:  # Whatever a file provokes, the next may be sound.
                    logger.exception("could not export from the store")
                self._pace.charge((time.thread_time_ns() - began_ns) / 1e9, time.monotonic())
            sent_ns = sum(sender.read_back_ns for sender, _ in senders)
            self._pace.charge((sent_ns - self._charged_ns) / 1e9, time.monotonic())
            self._charged_ns = sent_ns
            self._news.wait(_LOOK_EVERY_S)
            self._stopping.wait(max(self._pace.next_start() - time.monotonic(), 0))

    def _serve(self, sender: Sender, format: Format) -> None:
        cursors, claims = sender.cursors, []
        try:
            for key in cursors.keys():  # noqa: SIM118 (it is no mapping)
                if cursors.oldest_ns(key[0]) is not None:
                    claims += self._review(sender, key)
                elif not self._is_in_use(key[0]):
                    cursors.close(key)
            claims.sort(key=lambda each: ("/" in each.key[0], each.start_ns), reverse=True)
            claims = [each for each in claims if not self._gives_up_for_age(sender, each)]
            later, claims = claims[:-_MAX_FILES_A_ROUND], claims[-_MAX_FILES_A_ROUND:]
            for claim in later:
                cursors.expect(claim, 0, is_whole=False)
            if claims and not self._stopping.is_set():
                self._read_back(sender, format, claims)
        finally:
            for claim in claims:
                cursors.expect(claim, 0, is_whole=False)

    def _review(self, sender: Sender, key: Key) -> list[Claim]:
        seen_ns = sender.cursors.seen_ns(key)
        files = [each.stored for each in sources_of(self._store, key)]
        for span in (*sender.cursors.take_lost(key, files, seen_ns), *self._damaged(sender, key)):
            failure = Failure(Reason.NO_LONGER_STORED, f"{self._when(span)} left the store unsent")
            if outage := sender.health.outage:
                detail = f"{failure.detail}; {outage.failure.detail}"
                failure = Failure(outage.failure.reason, detail)
            sender.health.give_up(key[0], span.profiles, failure)
        return sender.cursors.claim(key, files, seen_ns) if sender.wants_more else []

    def _damaged(self, sender: Sender, key: Key) -> Iterator[Span]:
        """They stay in their span, where a merged file may have its middle."""
        for span in sender.cursors.unsent(key):
            for start_ns, end_ns, *_ in coverage.removed(self._store, key, span[:2]):
                if (own := (sender, key, end_ns)) not in self._counted:
                    remember(self._counted, own, None)
                    share = (end_ns - start_ns) / (span.end_ns - span.start_ns)
                    yield Span(start_ns, end_ns, max(round(share * span.profiles), 1))

    def _gives_up_for_age(self, sender: Sender, claim: Claim) -> bool:
        refusal = sender.too_old
        if refusal is None or claim.stored.end_ns + self._store.clock.skew_ns > refusal.oldest_ns:
            return False
        sender.health.give_up(claim.key[0], sender.cursors.expect(claim, 0, is_whole=True), refusal)
        return True

    def _read_back(self, sender: Sender, format: Format, claims: list[Claim]) -> None:
        """Takes those that it is done with off the end of the list."""
        cursors = sender.cursors
        # A merge that was under way when they were claimed has taken effect by now, or never will.
        listed = {key: sources_of(self._store, key) for key in {claim.key for claim in claims}}
        sources = {key: {each.stored: each for each in own} for key, own in listed.items()}
        files = []
        for claim in reversed(claims):
            if (source := sources[claim.key].get(claim.stored)) is None:
                self.wake()
                return
            losses_ns = coverage.losses_before(
                self._store, claim.key, claim.stored, sources[claim.key]
            )
            files.append(File(source, claim.key[0], cursors.settled_of(claim), losses_ns))
        job = Job(format, files, self._store.clock.skew_ns, sender.destination.max_queue_bytes // 2)
        book = self._meter.add_child_preparation
        for fields in paced_child.run("export.worker", job, self._pace, book, self._stopping):
            result, claim = Result(*fields), claims.pop()
            policy, now_s = claim.key[0], time.monotonic()
            profiles = cursors.expect(claim, len(result.requests), result.is_whole)
            if result.unreadable:
                failure = Failure(Reason.NO_LONGER_STORED, result.unreadable)
                sender.health.give_up(policy, max(profiles, 1), failure)
            if result.is_whole and not result.requests:
                self.wake()
            sender.put(Batch(policy, "", each, claim, now_s) for each in result.requests)

    def _when(self, span: Span) -> str:
        start, end = (
            time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime((ns + self._store.clock.skew_ns) / 1e9))
            for ns in span[:2]
        )
        return f"{start} to {end}"
