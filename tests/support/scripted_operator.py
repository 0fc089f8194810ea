"""The operator's side of the protocol on a loopback port, doing only what a test says."""

import contextlib
import json
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from fleetprof.api import agent_pb2
from fleetprof.api.protocol import SERVICE
from tests.support.store import answer_of
from tests.support.waiting import wait_for


class Upload:
    def __init__(self):
        self.context = self.start = None
        self.chunks, self.end = [], None

    def answer(self):
        wait_for(lambda: self.end, what="the end of an upload")
        return answer_of(b"".join(self.chunks), self.end)


class ScriptedOperator(contextlib.AbstractContextManager):
    def __init__(self):
        self.reports, self._created_s = [], {}
        self._assignment = agent_pb2.Assignment()
        self._outbox, self._uploads = queue.SimpleQueue(), {}
        self._server = grpc.server(ThreadPoolExecutor(16))
        methods = {
            "Connect": grpc.stream_stream_rpc_method_handler(
                self._connect,
                agent_pb2.AgentMessage.FromString,
                agent_pb2.OperatorMessage.SerializeToString,
            ),
            "Upload": grpc.stream_unary_rpc_method_handler(
                self._upload,
                agent_pb2.UploadPart.FromString,
                agent_pb2.UploadReceipt.SerializeToString,
            ),
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, methods)]
        )
        self.port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()

    def __exit__(self, *_):
        self._server.stop(0).wait()

    @property
    def report(self):
        return next(iter(self.reports[-1:]), None)

    def assign(self, fewer_reports=False, **specs):
        """A policy is made when it is first assigned."""
        self._assignment = agent_pb2.Assignment(fewer_reports=fewer_reports)
        for name, spec in specs.items():
            self._created_s.setdefault(name, time.monotonic())
            policy = {"uid": name, "name": name, "generation": 1, "spec_json": json.dumps(spec)}
            self._assignment.policies.add(**policy)
        self._outbox.put(self._assignment_now())

    def _assignment_now(self):
        message = agent_pb2.OperatorMessage(assignment=self._assignment)
        for policy in message.assignment.policies:
            policy.age_s = time.monotonic() - self._created_s[policy.name]
        return message

    def states(self):
        return {each.uid: each.state for each in self.report.policies} if self.report else None

    def fetch(self, fetch):
        fetch.id = str(len(self._uploads))
        upload = self._uploads[fetch.id] = Upload()
        self._outbox.put(agent_pb2.OperatorMessage(fetch=fetch))
        return upload

    def hang_up(self):
        """Returns once the agent is back."""
        outbox = self._outbox
        outbox.put(None)
        wait_for(lambda: self._outbox is not outbox, what="the agent to dial again")

    def _connect(self, messages, context):
        outbox = self._outbox = queue.SimpleQueue()
        context.add_callback(lambda: outbox.put(None))

        def listen():
            with contextlib.suppress(grpc.RpcError):
                for message in messages:
                    if message.HasField("report"):
                        self.reports.append(message.report)

        threading.Thread(target=listen, daemon=True).start()
        yield self._assignment_now()
        yield from iter(outbox.get, None)

    def _upload(self, parts, context):
        start = next(parts).start
        upload = self._uploads[start.id]
        upload.context, upload.start = context, start
        with contextlib.suppress(grpc.RpcError):
            for part in parts:
                if part.HasField("end"):
                    upload.end = part.end
                else:
                    upload.chunks.append(part.chunk)
        return agent_pb2.UploadReceipt()
