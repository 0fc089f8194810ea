"""Settings for the exporter, and profiles to give it."""

import contextlib
import json
import tempfile
import time
from pathlib import Path

from fleetprof.api.policy import parse_spec
from fleetprof.api.spec_model import validate
from fleetprof.profiles.labels import Labels
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Frame, Interval, Stack
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.collectors.stacks import RawStack
from fleetprof_agent.export.exporter import Exporter
from fleetprof_agent.export.settings import Settings
from fleetprof_agent.pipeline.export_labels import label_exported
from fleetprof_agent.pipeline.parts import IntervalPart
from fleetprof_agent.store.compaction import commit, plan_merges
from fleetprof_agent.store.merge_job import merged
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.targets.pods.names import Identity
from fleetprof_agent.targets.pods.selection import Scope
from tests.support.waiting import wait_for

START_NS, DURATION_NS = (int(time.time()) - 1200) * 10**9, 10**10


def settings(*destinations, **more):
    return validate(Settings, {"destinations": destinations, **more}, at=())


def config_file(folder, *destinations, **more):
    path = folder / "export.json"
    path.write_text(json.dumps({"destinations": destinations, **more}))
    return path


def stack(*names, process="app", pid=7, pod=None, **more):
    frames = tuple(Frame(name, binary="/bin/app") for name in names)
    return Stack(frames, Labels.of(pod, process=process, pid=pid, **more))


class Bench(contextlib.AbstractContextManager):
    """An exporter and a store, with no engine: the test hands over stacks as the writer would."""

    def __init__(self, *destinations, identities=None, folder=None, max_bytes=1 << 30, **more):
        """`identities` are by PID or by the pod's name. A `folder` outlives the bench."""
        self._identities, self._cgroups = identities or {}, []
        self._closing = contextlib.ExitStack()
        self.folder = folder or Path(self._closing.enter_context(tempfile.TemporaryDirectory()))
        self.folder.mkdir(exist_ok=True)
        self.meter = Meter(lambda: (0, 0))
        self.meter.track_only(["web", "shop/own"])
        self.store = ProfileStore(self.folder / "profiles", "worker-1", max_bytes)
        self.next_ns = {}
        """By policy and kind, where the next interval starts."""
        chosen = settings(*destinations, **{"flushTimeout": "1s", **more})
        self.exporter = Exporter(
            chosen, "worker-1", self.store, self.folder / "export", self.meter, self._identity_of
        )
        self._closing.callback(self.exporter.close)
        spec = parse_spec({"target": {"pods": {"all": True}}})
        self.policies = {
            "web": AssignedPolicy("web", "web", 1, spec),
            "shop/own": AssignedPolicy("shop/own", "own", 1, spec, scope=Scope("shop")),
        }
        self.exporter.assign(list(self.policies.values()))

    def __exit__(self, *_):
        self._closing.close()

    def _identity_of(self, cgroup_id):
        pod, pid = self._cgroups[cgroup_id]
        return self._identities.get(pid) or self._identities.get(pod and pod.name, Identity())

    def offer(
        self, counts=None, policy="web", timeline=None, ledger=None, hz=97, *, ceded=None, **more
    ):
        """`ceded` is how much of each count is another policy's to export."""
        counts = {stack("leaf", "main"): 1} if counts is None else counts
        ledger = ledger or Ledger(sum(counts.values()), recorded=sum(counts.values()))
        series = policy, more.get("kind")
        start_ns = more.pop("start_ns", None) or self.next_ns.get(series, START_NS)
        self.next_ns[series] = start_ns + DURATION_NS
        part = IntervalPart(policy, policy, Interval(start_ns, DURATION_NS, hz, ledger, **more))
        named = {}
        for each, count in counts.items():
            if (each.pod, each.pid) not in self._cgroups:
                self._cgroups.append((each.pod, each.pid))
            raw = RawStack(b"", None, self._cgroups.index((each.pod, each.pid)))
            named[raw], part.counts[raw], part.interval.counts[each] = each, count, count
            if own := count - (ceded or {}).get(each, 0):
                part.exported[raw] = own
            if timeline:
                part.timeline[raw] = part.interval.timeline[each] = timeline[each]
                part.exported_timeline[raw] = timeline[each][: None if each.state else own]
        self.exporter.expect([policy] if part.exported else [])
        label_exported(part, named, self.exporter.label_of)
        self.exporter.add(policy, policy, part.interval, self.store.add)

    def merge(self):
        """One round of the store's merges, as the compactor does them."""
        for job in plan_merges(self.store, only_if_pressed=False):
            for each in merged(job):
                commit(self.store, each)

    def wait_until_sent(self):
        wait_for(lambda: not self.metric("queue_bytes") + self.metric("behind_seconds"), 90)

    def report(self, policy="web", interval_s=100.0):
        return self.exporter.report(self.policies[policy], interval_s)

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in self.exporter.metrics()
            for sample in family.samples
            if sample.name == f"fleetprof_agent_export_{name}"
            and labels.items() <= sample.labels.items()
        )
