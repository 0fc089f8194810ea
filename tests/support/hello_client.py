"""Greets the chart's operator at an IP address as an agent would, and prints how that ended."""

import json
import sys

import grpc

from fleetprof.api import agent_pb2, protocol


def greet(address, authority, token, node):
    options = [
        ("grpc.ssl_target_name_override", "fleetprof-operator.fleetprof.svc"),
        ("grpc.enable_http_proxy", 0),
    ]
    credentials = grpc.ssl_channel_credentials(authority.encode())
    with grpc.secure_channel(f"{address}:{protocol.DEFAULT_PORT}", credentials, options) as channel:
        hello = agent_pb2.AgentMessage(hello=agent_pb2.Hello(node=node)).SerializeToString()
        metadata = [(protocol.TOKEN_KEY, f"Bearer {token}")] if token else []
        connect = channel.stream_stream(protocol.CONNECT_METHOD)
        try:
            list(connect(iter([hello]), metadata=metadata, timeout=60))
        except grpc.RpcError as error:
            return f"{error.code().name} {error.details()}"
    return "OK"


if __name__ == "__main__":
    print(greet(sys.argv[1], **json.load(sys.stdin)))
