"""Settings for the exporter, and profiles to give it."""

import contextlib
import json
from collections import Counter

from fleetprof.api.policy import parse_spec
from fleetprof.api.spec_model import validate
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Frame, Interval, Stack
from fleetprof_agent.accounting.meter import Meter
from fleetprof_agent.export.exporter import Exporter
from fleetprof_agent.export.settings import Settings
from fleetprof_agent.export.writer import Piece
from fleetprof_agent.orders import Order
from fleetprof_agent.pods.names import Identity
from fleetprof_agent.pods.selection import Scope
from fleetprof_agent.sampling.stacks import RawStack

START_NS, DURATION_NS = 1_767_600_000 * 10**9, 10**10


def settings(*destinations, **more):
    return validate(Settings, {"destinations": destinations, **more}, at=())


def config_file(folder, *destinations, **more):
    path = folder / "export.json"
    path.write_text(json.dumps({"destinations": destinations, **more}))
    return path


def stack(*names, process="app", pid=7, **more):
    return Stack(process, pid, tuple(Frame(name, binary="/bin/app") for name in names), **more)


class Bench(contextlib.AbstractContextManager):
    """An exporter with no engine: the test hands it named stacks, as the writer would."""

    def __init__(self, *destinations, identities=None, **more):
        """`identities` are by the pod's name."""
        self._identities, self._cgroups = identities or {}, [None]
        self.meter = Meter(lambda: (0, 0))
        chosen = settings(*destinations, **{"flushTimeout": "1s", **more})
        self.exporter = Exporter(chosen, "worker-1", self.meter, self._identity_of)
        spec = parse_spec({"target": {"pods": {"all": True}}})
        self.orders = {
            "web": Order("web", "web", 1, spec),
            "shop/own": Order("shop/own", "own", 1, spec, scope=Scope("shop")),
        }
        self.exporter.assign(list(self.orders.values()))

    def __exit__(self, *_):
        self.exporter.close()

    def _identity_of(self, cgroup_id):
        pod = self._cgroups[cgroup_id]
        return self._identities.get(pod and pod.name, Identity())

    def offer(self, counts=None, policy="web", timeline=None, ledger=None, hz=97, **more):
        counts = {stack("leaf", "main"): 1} if counts is None else counts
        ledger = ledger or Ledger(sum(counts.values()), recorded=sum(counts.values()))
        piece = Piece(policy, policy, Interval(START_NS, DURATION_NS, hz, ledger, **more))
        named = {}
        for each, count in counts.items():
            if each.pod not in self._cgroups:
                self._cgroups.append(each.pod)
            raw = RawStack(b"", None, self._cgroups.index(each.pod))
            named[raw], piece.counts[raw] = each, count
            if timeline:
                piece.exported_timeline[raw] = timeline[each]
        piece.exported = Counter(piece.counts)
        self.exporter.offer(piece, named)

    def report(self, policy="web", interval_s=100.0):
        return self.exporter.report(self.orders[policy], interval_s)

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in self.exporter.metrics()
            for sample in family.samples
            if sample.name == f"fleetprof_agent_export_{name}"
            and labels.items() <= sample.labels.items()
        )
