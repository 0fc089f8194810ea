"""The wire from the agent to the operator. It notes each report, and can be cut.

A cut wire holds bytes back and closes nothing, as TCP does in a partition. So when it is mended,
reports arrive that were fresh when they were sent.
"""

import asyncio
import contextlib
import threading
import time

from fleetprof.api.agent_pb2 import AgentMessage
from tests.faults.history import Heard

_PREFACE_BYTES, _FRAME_HEAD_BYTES, _MESSAGE_HEAD_BYTES = 24, 9, 5
_DATA, _CONNECT_STREAM = 0, 1


class _Messages:
    """Picks the messages of a connection's first gRPC call out of its HTTP/2 frames."""

    def __init__(self):
        self._frames, self._body = bytearray(), bytearray()
        self._to_skip = _PREFACE_BYTES

    def feed(self, data):
        frames, body = self._frames, self._body
        frames += data[self._to_skip :]
        self._to_skip = max(self._to_skip - len(data), 0)
        while len(frames) >= (end := _FRAME_HEAD_BYTES + int.from_bytes(frames[:3])):
            if frames[3] == _DATA and int.from_bytes(frames[5:9]) == _CONNECT_STREAM:
                body += frames[_FRAME_HEAD_BYTES:end]
            del frames[:end]
        while len(body) >= (end := _MESSAGE_HEAD_BYTES + int.from_bytes(body[1:5])):
            yield AgentMessage.FromString(bytes(body[_MESSAGE_HEAD_BYTES:end]))
            del body[:end]


class Tap:
    def __init__(self, cluster, operator_port, heard):
        self.report = None
        """The last to be delivered."""
        self.connections = 0
        self._operator_port, self._heard = operator_port, heard
        self._first_sent_s = {}
        self._writers = set()
        self._is_whole, self._is_over = asyncio.Event(), asyncio.Event()
        self._is_whole.set()
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(started)))
        with cluster.entered():  # The thread stays in the namespace.
            self._thread.start()
        assert started.wait(60)

    def close(self):
        self._loop.call_soon_threadsafe(self._is_over.set)
        self._thread.join()

    @contextlib.contextmanager
    def cut(self):
        self._loop.call_soon_threadsafe(self._is_whole.clear)
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._is_whole.set)

    def hang_up(self):
        self._loop.call_soon_threadsafe(self._hang_up)

    def _hang_up(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, started):
        self._loop = asyncio.get_running_loop()
        server = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        started.set()
        await self._is_over.wait()
        server.close()
        self._hang_up()

    async def _carry(self, from_agent, to_agent):
        ends = {to_agent}
        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):
                operator = await asyncio.open_connection("127.0.0.1", self._operator_port)
                self.connections += 1
                ends.add(operator[1])
                self._writers |= ends
                await asyncio.gather(
                    self._pass(from_agent, operator[1], _Messages()),
                    self._pass(operator[0], to_agent),
                )
        finally:
            self._writers -= ends
            for writer in ends:
                writer.close()

    async def _pass(self, reader, writer, messages=None):
        held = asyncio.Queue()

        async def deliver():
            while True:
                data, sent_s = await held.get()
                await self._is_whole.wait()
                if not data or writer.is_closing():
                    return writer.close()
                for message in messages.feed(data) if messages else ():
                    if message.HasField("report"):
                        self._note(message.report, sent_s)
                writer.write(data)

        delivering = asyncio.create_task(deliver())
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                held.put_nowait((data, time.monotonic()))
        held.put_nowait((b"", 0))
        await delivering

    def _note(self, report, sent_s):
        for part in report.policies:
            measured_s = None
            if part.HasField("measurement"):
                # Whatever age the agent gives it, it is no younger than when it was first sent.
                it = part.measurement
                identity = (part.uid, it.window_ns, it.cost.agent_fixed_ns, it.cost.bpf_ns)
                measured_s = min(self._first_sent_s.setdefault(identity, sent_s), sent_s - it.age_s)
            self._heard.append(
                Heard(time.monotonic(), part.uid, part.generation, part.state, measured_s)
            )
        self.report = report
