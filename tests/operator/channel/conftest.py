import asyncio

import pytest

from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.metrics import Metrics
from tests.support.site import Site


@pytest.fixture(scope="module")
def site(cluster, tmp_path_factory):
    return Site(cluster, tmp_path_factory.mktemp("site"))


@pytest.fixture
def with_kube(cluster):
    """Runs a coroutine function in this process, with a client of the real API server."""

    def run(work, kubeconfig=cluster.kubeconfig):
        async def main():
            kube = Kube(Credentials(str(kubeconfig)), Metrics())
            try:
                return await work(kube)
            finally:
                await kube.close()

        with cluster.entered():
            return asyncio.run(main())

    return run
