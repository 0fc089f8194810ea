"""How soon a full node's pods are followed, and what their changes cost the agent.

The API server and the cgroups are real; the benchmark stands in for the kubelet.
"""

import contextlib
import os
import queue
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.bare_pods import account_that_lists_pods, create_pods
from benchmarks.bench import Row, require_cgroup_mount
from fleetprof.api.policy import parse_spec
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.engine.loop import Engine
from fleetprof_agent.engine.options import Options
from fleetprof_agent.system.api_server import ApiServer
from fleetprof_agent.system.cgroups import CgroupTree
from fleetprof_agent.targets.pods.feed import PodFeed
from tools.localcluster.cluster import Cluster

_PODS, _ROUNDS, _WITHIN_S = 110, 10, 2.0
_SPEC = {
    "target": {"pods": {"selector": {"matchLabels": {"app": "web"}}}},
    "collection": {"interval": "5m"},
}


def run() -> Iterator[Row]:
    tree, root = CgroupTree(Path(require_cgroup_mount())), f"/fleetprof-bench-{os.getpid()}"
    with Cluster.temporary() as cluster, contextlib.ExitStack() as stack:
        stack.callback(tree.dissolve, root)
        uids = create_pods(cluster, "node", ["web"] * _PODS)
        folders = [tree.folder(f"{root}/kubepods/pod{uid}") for uid in uids]
        for folder in folders:
            (folder / os.urandom(32).hex()).mkdir(parents=True)
        counts = stack.enter_context(_engine(cluster, root))

        def seconds_until(targets: int, change: Callable[[], object]) -> float:
            started_s = time.monotonic()
            change()
            while counts.get(timeout=60) != targets:
                pass
            return time.monotonic() - started_s

        def label(text: str) -> Callable[[], object]:
            return lambda: cluster.kubectl("label", "--overwrite", "pod", "web-0", text)

        seconds_until(_PODS, lambda: None)
        relabelled, made = [], []
        for _ in range(_ROUNDS):
            relabelled.append(seconds_until(_PODS - 1, label("app=other")))
            relabelled.append(seconds_until(_PODS, label("app=web")))
            seconds_until(_PODS - 1, lambda: tree.dissolve(f"{root}/kubepods/{folders[1].name}"))
            time.sleep(0.1)  # Changes that come close together are looked at together.
            made.append(seconds_until(_PODS, folders[1].mkdir))
        yield _latency("from the start of `kubectl label` to the filter", relabelled)
        yield _latency("from a pod's new cgroup to the filter", made)
        for verb, what in (
            ("annotate", "an annotation"),
            ("label", "a label that no policy reads"),
        ):
            started_s = time.process_time()
            cluster.kubectl(verb, "pods", "--all", "noise=1")
            time.sleep(1)
            each_ms = (time.process_time() - started_s) / _PODS * 1e3
            yield Row(f"agent CPU for a pod's update: {what}", f"{each_ms:.2f} ms")


def _latency(what: str, seconds: list[float]) -> Row:
    figure = f"median {statistics.median(seconds) * 1e3:.0f} ms, worst {max(seconds) * 1e3:.0f} ms"
    return Row(f"{what}, {_PODS} pods", figure, f"{_WITHIN_S:.0f} s", max(seconds) < _WITHIN_S)


@contextlib.contextmanager
def _engine(cluster: Cluster, root: str) -> Iterator[queue.Queue[int]]:
    """Gives the policy's count of targets in each report."""
    account = account_that_lists_pods(cluster)
    counts: queue.Queue[int] = queue.Queue()
    with contextlib.closing(ApiServer("127.0.0.1", 6443, account)) as api:
        engine = Engine(
            Options(root, pod_feed=PodFeed(api, "node")),
            lambda *_: None,
            lambda snapshot: counts.put(snapshot.report.policies[0].targets),
        )
        with cluster.entered():  # The threads that it starts stay in the cluster's network.
            engine.start([AssignedPolicy("p", "p", 1, parse_spec(_SPEC))])
        try:
            yield counts
        finally:
            engine.stop(0)
            engine.finished.result()
