"""The operator's relay over nodes whose gRPC calls are faked."""

import asyncio
import io
from types import SimpleNamespace

from fleetprof.api.agent_pb2 import Host, Report
from fleetprof.api.profile_request import FORGERY
from fleetprof_client.fetch.reply_reader import read_reply
from fleetprof_operator.channel import uploads
from fleetprof_operator.channel.admission import Admission, Identity
from fleetprof_operator.channel.refusals import RefusalLog
from fleetprof_operator.fetch.records import Records
from fleetprof_operator.fetch.relay import Relay
from fleetprof_operator.fetch.scope import Scope
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.state.resources import Moment
from tests.support.simulated_fleet import SimulatedFleet


class Nodes:
    """Its admission admits nobody, so an upload passes only by the token of its own stream."""

    def __init__(self, count, script):
        self.fleet = SimulatedFleet(*(f"n{number}" for number in range(count))).fleet
        self.uploads = uploads.Uploads(Admission(None), RefusalLog(Metrics()))
        self.script = script
        self.calls = set()
        self.most_calls = self.reads = 0
        for name in self.fleet.nodes:
            self.fleet.put_report(name, "1", 0, Report(host=Host(features=["Fetch"])), 0)
            wake = SimpleNamespace(set=lambda name=name: self._obey(name))
            self.uploads.open(name, Identity(name, f"token-{name}"), wake)

    def _obey(self, name):
        if (parts := self.script(self.uploads.streams[name].next_query(), name)) is None:
            return

        async def read():
            self.reads += 1
            part = next(parts, None)
            return part.SerializeToString() if part else await asyncio.Future()

        context = SimpleNamespace(
            read=read,
            peer=lambda: name,
            invocation_metadata=lambda: [("authorization", f"Bearer token-{name}")],
            set_code=lambda code: None,
            set_details=lambda details: None,
        )
        call = asyncio.create_task(self.uploads.handler.stream_unary(None, context))
        self.calls.add(call)
        call.add_done_callback(self.calls.discard)
        self.most_calls = max(self.most_calls, len(self.calls))

    async def fetch(self, write=None, spec=FORGERY, tenancy=None):
        written = io.BytesIO()

        async def keep(data):
            written.write(data)
            if write:
                await write(data)

        now = Moment.now()
        fetch = Relay(Scope(Records.starting(self.fleet, now), spec, tenancy, now), self.uploads)
        await fetch.run(keep)
        written.seek(0)
        return list(read_reply(written.read))
