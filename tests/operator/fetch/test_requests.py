"""The operator's view of ProfileRequests, in the test's process, on a real API server."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from fleetprof.api import profile_request
from fleetprof.api.profile_request import FORGERY, hash_of, parse_request_spec
from fleetprof.errors import BadInputError
from fleetprof.kube.errors import ApiError
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.fetch import requests
from fleetprof_operator.fetch.audit import Audit, DeniedError
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.metrics import Metrics

SECRET = "s" * 43
PATH = profile_request.requests_path("default")


class CountingKube(Kube):
    sent = 0

    async def request(self, *arguments, **options):
        self.sent += 1
        return await super().request(*arguments, **options)


def manifest(**spec):
    body = profile_request.manifest(FORGERY)
    body["spec"] |= {"secretHash": hash_of(SECRET), "requester": "admin"} | spec
    return body


@pytest.fixture
def run(cluster):
    """Runs a coroutine function, which is given the parts."""

    async def main(work):
        metrics, tasks = Metrics(), []
        kube = CountingKube(Credentials(str(cluster.kubeconfig)), metrics)
        known = requests.Requests(kube, Audit(metrics.registry), "home")

        async def create(**fields):
            return (await kube.request("POST", PATH, manifest(**fields)))["metadata"]["name"]

        async def until_left(count):
            async with asyncio.timeout(60):
                while len((await kube.request("GET", PATH))["items"]) != count:
                    await asyncio.sleep(0.1)

        def start():
            tasks.extend(map(asyncio.create_task, (known.run(), known.sweep())))

        try:
            await work(SimpleNamespace(**locals()))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await kube.request("DELETE", PATH)
            await kube.close()

    def run(work):
        with cluster.entered():
            asyncio.run(main(work))

    return run


def test_an_abandoned_request_stops_working_and_is_removed(run, monkeypatch, caplog):
    async def work(it):
        pending = await it.known.find("default", await it.create(), SECRET)
        monkeypatch.setattr(requests, "LIFETIME_S", 0)
        with pytest.raises(DeniedError) as denial:
            await it.known.redeem(pending)
        assert denial.value.detail == "it has expired"
        it.start()
        await it.until_left(0)
        await it.create()  # The list found the first, and the watch must find this one.
        await it.until_left(0)

    caplog.set_level("INFO")
    run(work)
    removed = [record for record in caplog.records if record.msg.startswith("removed")]
    assert {(record.requester, record.cause) for record in removed} == {("admin", "expired")}


def test_a_namespaces_surplus_is_removed_at_once(run, monkeypatch):
    async def work(it):
        it.start()
        names = [await it.create() for _ in range(5)]
        await it.until_left(2)
        left = [item["metadata"]["name"] for item in (await it.kube.request("GET", PATH))["items"]]
        assert set(left) < set(names)

    monkeypatch.setattr(requests, "MAX_PER_NAMESPACE", 2)
    run(work)


def test_a_thousand_guesses_cost_the_api_server_a_few_reads(run, monkeypatch):
    async def work(it):
        guesses = (it.known.find("default", f"guess-{number}", SECRET) for number in range(1000))
        denials = await asyncio.gather(*guesses, return_exceptions=True)
        assert {denial.reason for denial in denials} == {"Unknown", "Busy"}
        assert it.kube.sent == 20

    monkeypatch.setattr(requests, "_LOOKUPS_PER_S", 1e-9)
    run(work)


SPECS = [
    ({"policy": "shop/web", "workload": "Deployment/web", "nodes": ["a.b"]}, True),
    ({"policy": "a/b/c"}, False),
    ({"secretHash": SECRET}, False),
    ({"requester": ""}, False),
    ({"profile": "Heap"}, False),
    ({"fromAgeMs": 5, "toAgeMs": 5}, False),
    ({"fromAgeMs": profile_request.MAX_AGE_MS + 1}, False),
    ({"toAgeMs": -1}, False),
    ({"namespace": ""}, False),
    ({"workload": "two\nlines"}, False),
    ({"nodes": ["a"] * 1001}, False),
]


def test_the_api_server_and_the_model_accept_the_same_requests(run):
    async def work(it):
        for spec, is_valid in SPECS:
            accepted = []
            with contextlib.suppress(ApiError):
                accepted.append(await it.create(**spec))
            with contextlib.suppress(BadInputError):
                accepted.append(parse_request_spec(manifest(**spec)["spec"]))
            assert len(accepted) == (2 if is_valid else 0), spec

    run(work)
