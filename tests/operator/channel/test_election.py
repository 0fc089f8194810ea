"""The election against the real API server, with a short Lease."""

import asyncio
import json
import time

import pytest

from fleetprof.kube.errors import ApiError
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.kube.election import Election, Timing
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.options import LeaseOptions

SHORT = Timing(duration_s=3, deadline_s=2.5, renew_s=0.2, poll_s=0.05)
PATIENT = Timing(duration_s=60, deadline_s=50, renew_s=0.1, poll_s=0.05)


def candidate(kube, site, lease, timing, identity="same"):
    return Election(kube, LeaseOptions(site.namespace, lease, identity, "::1"), 7443, timing)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


def test_one_of_many_wins_and_its_release_lets_one_more_in(site, with_kube):
    async def scene(kube):
        all_of_them = [candidate(kube, site, "race", PATIENT) for _ in range(5)]
        heard = []
        tasks = [asyncio.create_task(each.win(heard.append)) for each in all_of_them]
        for winners in (1, 2):
            await until(lambda: any(each.leads() for each in all_of_them))
            heard.clear()
            await until(lambda: len(heard) > 10)
            assert sum(task.done() for task in tasks) == winners
            [leader] = [each for each in all_of_them if each.leads()]
            assert {str(leader.address) for leader in heard if leader} <= {"[::1]:7443"}
            await leader.release()

    with_kube(scene)


@pytest.mark.parametrize("year", [1999, 2999])
def test_a_dead_holder_is_waited_out_whatever_its_clock_said(site, with_kube, year):
    spec = {"holderIdentity": "dead", "renewTime": f"{year}-01-01T00:00:00.000000Z"}
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": spec}
    site.kubectl("create", "-f", "-", input=json.dumps(lease | {"metadata": {"name": f"y{year}"}}))

    async def scene(kube):
        began_s = time.monotonic()
        await candidate(kube, site, f"y{year}", PATIENT._replace(duration_s=1)).win(lambda _: None)
        assert time.monotonic() - began_s >= 1

    with_kube(scene)


def test_a_leader_that_is_cut_off_stops_writing_before_another_leads(site, with_kube):
    class Severed(Kube):
        cut = False

        async def request(self, *arguments, **options):
            if self.cut:
                await asyncio.Event().wait()
            return await super().request(*arguments, **options)

    async def scene(kube):
        credentials = Credentials(str(site.cluster.kubeconfig))
        line = Severed(credentials, Metrics())
        first, second = candidate(line, site, "cut", SHORT), candidate(kube, site, "cut", SHORT)
        writer = Kube(credentials, Metrics(), may_write=first.leads)
        await first.win(lambda _: None)
        holding = asyncio.create_task(first.hold())
        line.cut = True
        await second.win(lambda _: None)
        assert holding.done()
        with pytest.raises(ApiError, match="no longer leads"):
            await writer.request("DELETE", f"/api/v1/namespaces/{site.namespace}/secrets/none")
        await asyncio.gather(line.close(), writer.close())

    with_kube(scene)


def test_deleting_the_lease_makes_no_second_leader(site, with_kube):
    async def scene(kube):
        first, second = (candidate(kube, site, "gone", PATIENT, name) for name in "ab")
        await first.win(lambda _: None)
        heard = []
        waiting = asyncio.create_task(second.win(heard.append))
        await until(lambda: heard)
        site.kubectl("delete", "lease", "gone")
        heard.clear()
        await until(lambda: len(heard) > 3)
        holding = asyncio.create_task(first.hold())
        await until(lambda: site.kubectl("get", "lease", "gone", "--ignore-not-found"))
        assert not waiting.done()
        assert not holding.done()
        assert site.get("lease", "gone")["spec"]["holderIdentity"] == "a"

    with_kube(scene)
