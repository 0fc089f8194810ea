"""A store on a clock that the test sets, with the real child process for queries and merges."""

import asyncio
import io
from collections import Counter
from concurrent.futures import Future
from typing import NamedTuple

from fleetprof.api import agent_pb2
from fleetprof.coverage.record import SAMPLED, SOMETHING
from fleetprof.profiles.labels import Pod, process_labels
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Frame, Interval, Profile, Stack
from fleetprof.profiles.pprof import decode
from fleetprof_agent.store import clock, profile_store, queries
from fleetprof_agent.store.compaction import Compactor
from fleetprof_agent.store.folders import folder_name
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.store.recorder import Assigned, Seen
from tests.support.profiles import START_NS

SECOND_NS, MINUTE, HOUR = 10**9, 60, 3600
WEB = Pod("shop", "web-1", "server", "web:1", "Deployment", "web", "aaa")
VAULT = Pod("vault", "vault-0", "keys", "vault:1", "StatefulSet", "vault", "bbb")


def at(function, pod=WEB, process="app", pid=7):
    return Stack((Frame(function), Frame("main")), process_labels(process, pid, pod))


class Answer(NamedTuple):
    profile: Profile | None
    end: agent_pb2.UploadEnd
    content: bytes

    @property
    def counts(self):
        intervals = self.profile.intervals if self.profile else ()
        return sum((each.counts for each in intervals), Counter())

    @property
    def gaps(self):
        return [(round(g.from_age_s), round(g.to_age_s), g.reason) for g in self.end.gaps]

    @property
    def losses(self):
        return [gap for gap, sent in zip(self.gaps, self.end.gaps, strict=True) if sent.lost]


def answer_of(content, end):
    assert end.bytes == len(content)
    return Answer(decode(io.BytesIO(content), "answer") if content else None, end, content)


def fetch_of(policy="p", since_s=HOUR, **fields):
    return agent_pb2.Fetch(
        **{"id": "x", "policy": policy, "kind": "OnCPU", "from_age_s": since_s, **fields}
    )


def flushed_at_once(_policy):
    done = Future()
    done.set_result(None)
    return done


class Bench:
    """`wall_ns`, `boot_ns` and `boot` stand in for the machine's clocks."""

    def __init__(self, root, monkeypatch, max_bytes=64 << 20):
        self.folder, self.max_bytes = root / "profiles", max_bytes
        self.wall_ns, self.boot_ns, self.boot = START_NS, 1000 * SECOND_NS, "first"
        self.charges, self.flush = [], flushed_at_once
        for module in (clock, queries):
            monkeypatch.setattr(module, "read_clocks", lambda: (self.wall_ns, self.boot_ns))
        monkeypatch.setattr(profile_store, "boot_id", lambda: self.boot)
        self.assigned, self.seen = {}, {}
        # An agent has been there, in touch with the operator, for longer than the store.
        self.wait(-30 * HOUR)
        self.restart()
        self.wait(30 * HOUR)
        self.store.tidy()

    @property
    def now_ns(self):
        return self.store.clock.setting.origin_ns + self.boot_ns

    def restart(self):
        """As after SIGKILL, unless the store was closed. The policies go on as they were."""
        self.store = ProfileStore(self.folder, "node", self.max_bytes)
        self.compactor = Compactor(self.store, self._charge)
        self._tell()

    def run(self, policy="p", outcome=SAMPLED, targets=("shop",), uid="u", age_s=0, **more):
        """The policy is assigned, and the engine finds it in this state."""
        name, created_ns = folder_name(policy), self.now_ns - age_s * SECOND_NS
        if name not in self.assigned or self.assigned[name].uid != uid:
            self.assigned[name] = Assigned(uid, created_ns=created_ns)
        outcome = (outcome,) if isinstance(outcome, str) else outcome
        targets = (SOMETHING, *targets) if targets else ()
        self.seen[name] = Seen(uid, 1, outcome, targets, **more)
        self._tell()

    def remove(self, policy="p"):
        del self.assigned[folder_name(policy)], self.seen[folder_name(policy)]
        self._tell()

    def _tell(self):
        with self.store.locked() as recorder:
            recorder.assign(dict(self.assigned), self.now_ns)
            recorder.follow(self.seen, self.now_ns, self.now_ns)

    def wait(self, seconds):
        self.wall_ns += seconds * SECOND_NS
        self.boot_ns += seconds * SECOND_NS

    def interval(self, counts, seconds=10, hz=19, filtered=0, **drops):
        """The next interval, which is then over."""
        recorded = sum(counts.values())
        ledger = Ledger(recorded + filtered + sum(drops.values()), filtered, recorded, **drops)
        made = Interval(self.wall_ns, seconds * SECOND_NS, hz, ledger, Counter(counts))
        self.wait(seconds)
        return made

    def sample(self, counts, policy="p", **more):
        self.store.add(policy, self.interval(counts, **more))

    def merge(self, since_merging_s=HOUR):
        return asyncio.run(self.compactor.tidy_and_merge(since_merging_s))

    def queries(self):
        return queries.Queries(self.store, self.flush, self._charge)

    def _charge(self, uids, spent_ns):
        self.charges.append((list(uids), spent_ns))

    def fetch(self, *args, **fields):
        answer = asyncio.run(ask(self.queries(), fetch_of(*args, **fields)))
        asyncio.run(self.store.on_disk(lambda: None))
        return answer

    def files(self, policy="p"):
        return sorted((self.folder / policy).glob("*cpu.[sp]*"))


async def ask(answerer, fetch):
    answers = []

    async def send(content, end):
        answers.append(answer_of(content, end))

    await answerer.answer(fetch, send)
    return answers[0]
