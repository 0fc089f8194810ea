"""Nodes' profiles of a known shape, and the operator's replies that carry them."""

import io

from fleetprof.api import reply
from fleetprof.api.agent_pb2 import UploadEnd
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.labels import Pod, process_labels
from fleetprof.profiles.model import Profile, Stack
from fleetprof.profiles.pprof import encode
from fleetprof_cli.printing.stderr import StderrProgress
from fleetprof_client.fetch.gathering import gather
from fleetprof_client.fetch.query import Query, Span
from fleetprof_client.fetch.reply_reader import read_reply
from tests.support.profiles import MAIN, PRICE, START_NS, interval


def in_pod(name, *frames, revision="a"):
    pod = Pod("shop", name, "server", "app:1", "Deployment", "checkout", revision)
    return Stack(frames or (PRICE, MAIN), process_labels("shop", 7, pod))


def content_of(*intervals):
    return encode(Profile("checkout", "what-the-node-calls-itself", list(intervals)))


def one_pod(name, samples=100, **options):
    return content_of(interval(0, {in_pod(name): samples}, **options))


def reply_of(answers, **plan):
    """Each node's answer is its profile, that and the fields of its UploadEnd, or a Missing."""
    frames = [reply.OPENING, reply.plan_frame(reply.Plan(len(answers), **plan))]
    for slot, (node, answer) in enumerate(answers.items()):
        if isinstance(answer, reply.Missing):
            frames.append(reply.missing_frame(slot, answer))
            continue
        content, end = answer if isinstance(answer, tuple) else (answer, {})
        frames.append(reply.chunk_frame(slot, content))
        frames.append(reply.answer_frame(slot, node, UploadEnd(bytes=len(content), **end)))
    return b"".join([*frames, reply.end_frame(len(answers))])


def gathered(answers, kind=ProfileKind.ON_CPU, **filters):
    data = answers if isinstance(answers, bytes) else reply_of(answers)
    query = Query("checkout", kind, Span(START_NS / 1e9, START_NS / 1e9 + 60), **filters)
    return gather(read_reply(io.BytesIO(data).read), query, StderrProgress())
