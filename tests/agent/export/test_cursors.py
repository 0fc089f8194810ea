"""Random histories of one destination's cursors, against a list of what was sent."""

import json
import random
from collections import Counter

import pytest

from fleetprof.coverage.stored import Stored
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.export.cursors import Cursors
from fleetprof_agent.export.encoding import Request

KEY = "web", ProfileKind.ON_CPU
SECOND_NS = 10**9


class History:
    """Each interval is one request. A merged file has those of its sources."""

    def __init__(self, folder, seed):
        self.folder, self.rng = folder, random.Random(seed)
        self.cursors, self.now_ns = Cursors(folder), 1_800_000_000 * SECOND_NS
        self.files, self.queue = [], []
        self.stored, self.sent, self.evicted, self.counted = 0, Counter(), set(), 0

    def store(self, then_die=False):
        # Now and then after a pause, and with the overlap that two clocks can make.
        start_ns = self.now_ns + self.rng.choice((0, 0, 0, -500_000, 900 * SECOND_NS))
        self.now_ns = start_ns + self.rng.choice((SECOND_NS // 50, 10 * SECOND_NS))
        stored = Stored(KEY[1], start_ns, self.now_ns, self.stored, self.stored)
        self.cursors.open(KEY, start_ns)
        self.files.append(stored)
        self.stored += 1
        if then_die:
            self.die()
        else:
            self.queue.append((self.cursors.enter(KEY, stored, 1), 0))

    def store_and_die(self):
        self.store(then_die=True)

    def die(self):
        self.cursors, self.queue = Cursors(self.folder), []
        for key in self.cursors:
            self.cursors.recover(key, self.files)

    def send(self):
        if self.queue:
            claim, series = self.queue.pop(self.rng.randrange(len(self.queue)))
            self.sent[claim.stored.first + series] += 1
            self.cursors.settle(claim, Request(series, 1, 0, b""))

    def spill(self):
        if self.queue:
            self.cursors.put_back(self.queue.pop(self.rng.randrange(len(self.queue)))[0])

    def evict(self):
        if self.files:
            oldest = self.files.pop(0)
            self.evicted.update(range(oldest.first, oldest.last + 1))

    def merge(self):
        at = self.rng.randrange(len(self.files) + 1)
        for run in list(self.cursors.split(KEY, self.files[at : at + 5])):
            if len(run) > 1:
                joined = run[0]._replace(end_ns=run[-1].end_ns, last=run[-1].last, level=1)
                self.files[self.files.index(run[0]) : self.files.index(run[-1]) + 1] = [joined]

    def read_back(self):
        for key in self.cursors:
            seen_ns = self.cursors.seen_ns(key)
            self.counted += len(self.cursors.take_lost(key, self.files, seen_ns))
            for claim in self.cursors.claim(key, self.files, seen_ns):
                done = self.cursors.settled_of(claim).get(1, 0)
                all_series = range(claim.stored.last - claim.stored.first + 1)
                left = [series for series in all_series if not done >> series & 1]
                self.cursors.expect(claim, len(left), is_whole=True)
                self.queue += [(claim, series) for series in left]

    def finish(self):
        for _ in range(2):
            while self.queue:
                self.send()
            self.read_back()


def run_history(folder, seed, evicts):
    history = History(folder, seed)
    steps = {history.store: 6, history.send: 4, history.spill: 3, history.merge: 3}
    steps |= {history.read_back: 1, history.die: 0.5, history.store_and_die: 0.5}
    steps[history.evict] = evicts
    for step in history.rng.choices(list(steps), list(steps.values()), k=150):
        step()
    history.finish()

    assert set(history.sent.values()) == {1}, seed
    lost = set(range(history.stored)) - set(history.sent)
    assert lost <= history.evicted, seed
    assert bool(lost) == bool(history.counted), seed
    assert history.cursors.oldest_ns() is None, seed


@pytest.mark.parametrize("evicts", [0, 2])
def test_each_interval_is_sent_once_or_else_has_left_the_store_and_that_is_noticed(
    tmp_path, evicts
):
    for seed in range(20):
        run_history(tmp_path / str(seed), seed, evicts)


def test_a_damaged_cursor_is_counted_and_stops_nothing(tmp_path):
    history = History(tmp_path / "otel", 0)
    history.store()
    [path] = history.folder.iterdir()
    sound = json.loads(path.read_text())
    wrong = (None, -1, 1.5, [[]], [[2, 1, 1]], {"a": {"b": "c"}}, 1 << 70)
    texts = ["", "[" * 100_000, *(json.dumps(sound | {key: v}) for key in sound for v in wrong)]
    for text in texts:
        path.write_text(text)
        assert (Cursors(history.folder).unreadable, path.exists()) == (1, False), text
