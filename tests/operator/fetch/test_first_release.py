"""A tenant's fetch from an agent that knows no namespace UIDs. A real store answers, by name."""

import asyncio
import gzip
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fleetprof.api import reply
from fleetprof.api.agent_pb2 import UploadPart
from fleetprof.api.profile_request import FORGERY
from fleetprof_operator.fetch import first_release
from fleetprof_operator.fetch.requests import TenantNamespace
from tests.support.faked_uploads import Nodes
from tests.support.gateway import upload_of
from tests.support.store import VAULT, Bench, answer_of, ask, at

BORN_AGO_S = 25


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def fetch(bench, policy="p"):
    """The node's last event, and all that the operator sent."""
    began_s, boot_ns, sent = time.monotonic(), bench.boot_ns, []

    def script(query, name):
        assert not (query.confined_uid or query.confined_age_s)  # It would refuse the query.
        elapsed_ns = boot_ns + round((time.monotonic() - began_s) * 1e9) - bench.boot_ns
        bench.wall_ns, bench.boot_ns = bench.wall_ns + elapsed_ns, bench.boot_ns + elapsed_ns
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(asyncio.run, ask(bench.queries(), query)).result()
        *parts, _ = upload_of(query, name, *filter(None, [answer.content]))
        return iter([*parts, UploadPart(end=answer.end)])

    async def write(data):
        sent.append(data)

    spec = FORGERY.model_copy(update={"policy": policy, "from_age_ms": 300_000})
    tenancy = TenantNamespace("shop", "new", began_s - BORN_AGO_S)
    events = asyncio.run(Nodes(1, script).fetch(write, spec, tenancy))
    chunks = [each[9:] for each in sent if each.startswith(b"C")]
    *_, last = (each for each in events if not isinstance(each, reply.Waiting))
    return last, b"".join(map(gzip.decompress, chunks))


def lost(event):
    return [
        (gap.reason, round(gap.from_age_s - gap.to_age_s)) for gap in event.end.gaps if gap.lost
    ]


def test_an_interval_that_may_hold_a_predecessor_s_stacks_never_leaves_the_operator(bench):
    bench.sample({at("secret"): 7}, policy="shop/former")
    for counts in ({at("secret"): 5, at("serve"): 1}, {at("serve"): 2}, {at("serve"): 4}):
        bench.sample(counts)
    event, sent = fetch(bench)
    assert answer_of(event.profile, event.end).counts == {at("serve"): 6}
    assert b"serve" in sent and b"secret" not in sent
    assert (lost(event), event.end.policies) == ([("Unattributed", 5)], [])


def test_one_that_holds_nothing_of_the_name_costs_the_namespace_nothing(bench):
    for counts in ({at("secret"): 5}, {at("unseal", VAULT): 1}, {at("serve"): 2}, {at("serve"): 4}):
        bench.sample(counts)
    event, sent = fetch(bench)
    assert (answer_of(event.profile, event.end).counts, lost(event)) == ({at("serve"): 6}, [])
    assert b"secret" not in sent


def test_a_policy_s_name_gives_only_what_was_sampled_since_the_namespace_was_made(bench):
    bench.sample({at("secret"): 7}, policy="shop/own")
    bench.wait(20)
    bench.sample({at("serve"): 2}, policy="shop/own")
    event, sent = fetch(bench, "shop/own")
    assert answer_of(event.profile, event.end).counts == {at("serve"): 2}
    assert b"secret" not in sent


def test_what_is_held_back_is_bounded(bench, monkeypatch):
    monkeypatch.setattr(first_release, "MAX_HELD_BYTES", 10)
    bench.sample({at("serve"): 2})
    event, sent = fetch(bench)
    assert (event.reason, sent) == (reply.Absence.AGENT_TOO_OLD, b"")
