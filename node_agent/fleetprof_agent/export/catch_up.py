"""Reads back from the store what a destination lacks, and counts what has left the store unsent.

One thread serves all destinations, oldest first and tenants last, with one child process at a time.
No policy causes this work, so it is in the node's tax alone, and is held to a hundredth of the
node. One merged file can take many seconds, so a pause between files would not keep that pace: the
child is stopped whenever it has had its share.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from fleetprof.daemon.bucket import Bucket
from fleetprof_agent.export.backlog import Queued
from fleetprof_agent.export.catch_up_job import File, Job, Result
from fleetprof_agent.export.cursor import Claim, Span
from fleetprof_agent.export.encoding import Format
from fleetprof_agent.export.failures import Failure, Reason
from fleetprof_agent.export.sender import Sender
from fleetprof_agent.export.stored import losses_before, removed, sources_of
from fleetprof_agent.store.child import LEAST_MEMORY_BYTES, MAX_MEMORY_BYTES
from fleetprof_agent.store.folders import Key
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.system import child_memory
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.child import Child, spawn

_SHARE_OF_NODE, _BURST_S = 0.01, 2.0
_LOOK_EVERY_S = 30.0
_SLICE_S, _PAUSED_LOOK_EVERY_S = 0.1, 1.0
_MAX_FILES_A_ROUND = 256

logger = logging.getLogger(__name__)


class CatchUp:
    def __init__(self, store: ProfileStore, meter: Meter, is_in_use: Callable[[str], bool]) -> None:
        """`is_in_use` tells whether a policy may store more that is to be sent."""
        self._store, self._meter, self._is_in_use = store, meter, is_in_use
        self._cpu_s = Bucket(_SHARE_OF_NODE * (os.cpu_count() or 1), _BURST_S)
        self._charged_ns = 0
        self._counted: dict[tuple[Sender, Key, int], None] = {}
        self._woken, self._stopping = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, senders: Sequence[tuple[Sender, Format]]) -> None:
        self._thread = threading.Thread(
            target=self._main, args=[senders], name="export-catch-up", daemon=True
        )
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, timeout_s: float) -> None:
        self._stopping.set()
        self._woken.set()
        if self._thread:
            self._thread.join(timeout_s)

    def _main(self, senders: Sequence[tuple[Sender, Format]]) -> None:
        while not self._stopping.is_set():
            self._woken.clear()
            for sender, format in senders:
                began_ns = time.thread_time_ns()
                try:
                    with self._meter.preparing():
                        self._serve(sender, format)
                except Exception:  # Whatever a file provokes, the next may be sound.
                    logger.exception("could not export from the store")
                self._spend(time.thread_time_ns() - began_ns)
            sent_ns = sum(sender.read_back_ns for sender, _ in senders)
            self._spend(sent_ns - self._charged_ns)
            self._charged_ns = sent_ns
            self._woken.wait(_LOOK_EVERY_S)
            self._stopping.wait(self._spend(0))

    def _serve(self, sender: Sender, format: Format) -> None:
        cursors, claims = sender.cursors, []
        try:
            for key in cursors:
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
            for start_ns, end_ns, *_ in removed(self._store, key, span[:2]):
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
            losses_ns = losses_before(self._store, claim.key, claim.stored, sources[claim.key])
            files.append(File(source, claim.key[0], cursors.settled_of(claim), losses_ns))
        job = Job(format, files, self._store.clock.skew_ns, sender.destination.max_queue_bytes // 2)
        for result in self._run_at_pace(job):
            claim = claims.pop()
            policy, now_s = claim.key[0], time.monotonic()
            profiles = cursors.expect(claim, len(result.requests), result.is_whole)
            if result.unreadable:
                failure = Failure(Reason.NO_LONGER_STORED, result.unreadable)
                sender.health.give_up(policy, max(profiles, 1), failure)
            if result.is_whole and not result.requests:
                self.wake()
            sender.put(Queued(policy, "", each, claim, now_s) for each in result.requests)

    def _run_at_pace(self, job: Job) -> Iterator[Result]:
        """What the child gave before it ended, however it did. May raise OSError."""
        grant = child_memory.reserve(MAX_MEMORY_BYTES, LEAST_MEMORY_BYTES, 0)
        with spawn(f"{__package__}.catch_up_job:run", [job], grant) as child:
            charged_ns, is_over = 0, False
            while not is_over:
                is_over = child.read(_SLICE_S) or self._stopping.is_set()
                spent_ns = (child.close() if is_over else child.cpu_ns) - charged_ns
                charged_ns += spent_ns
                self._meter.add_child_preparation(spent_ns)
                if self._spend(spent_ns) and not is_over:
                    self._pause(child)
        return child.results()

    def _pause(self, child: Child) -> None:
        """Until it is within its share again, and there is memory for it."""
        child.pause()
        while not child.was_killed and ((wait_s := self._spend(0)) or not child.resume()):
            if self._stopping.wait(min(wait_s or _PAUSED_LOOK_EVERY_S, _PAUSED_LOOK_EVERY_S)):
                child.kill()

    def _spend(self, cpu_ns: int) -> float:
        """Returns the seconds until more may be spent."""
        return self._cpu_s.borrow(cpu_ns / 1e9, time.monotonic())

    def _when(self, span: Span) -> str:
        start, end = (
            time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime((ns + self._store.clock.skew_ns) / 1e9))
            for ns in span[:2]
        )
        return f"{start} to {end}"
