"""The real operator and API server under a fleet of simulated agents, with 20 policies on each.

`python -m benchmarks.fleet 1000` runs one size. docs/performance.md has the method.
"""

import asyncio
from collections.abc import Iterator, Sequence

from benchmarks.bench import Row
from benchmarks.fleet.stage import Stage
from benchmarks.fleet.trial import Trial
from fleetprof.daemon.descriptors import allow_many_descriptors
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.metrics import Metrics
from tools.localcluster.cluster import Cluster

SIZES = (100, 1000, 5000)
STEADY_S = 10.0


def run(sizes: Sequence[int] = SIZES, steady_s: float = STEADY_S) -> Iterator[Row]:
    """One cluster grows from size to size, and each gets a new operator and new agents."""
    allow_many_descriptors()

    async def connect(cluster: Cluster) -> Kube:
        return Kube(Credentials(str(cluster.kubeconfig)), Metrics())

    with Cluster.temporary() as cluster, cluster.entered(), asyncio.Runner() as runner:
        stage = Stage(cluster, runner.run(connect(cluster)))
        try:
            for nodes in sorted(sizes):
                runner.run(stage.furnish(nodes))
                trial = Trial(stage, steady_s)
                try:
                    for step in trial.steps():
                        for row in runner.run(step()):
                            yield row._replace(what=f"{nodes:,} simulated nodes: {row.what}")
                finally:
                    runner.run(trial.close())
        finally:
            runner.run(stage.kube.close())
