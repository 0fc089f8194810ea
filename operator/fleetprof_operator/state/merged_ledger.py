"""Tells whether any CPU recorded or dropped a sample, without a loop over the CPUs in Python.

A repeated message field can be parsed as a single one. Its entries are then merged, and since a
zero is never serialised, each count ends up as the last that was not zero.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from fleetprof.api import agent_pb2

_PACKAGE = "fleetprof.merged"


def _holder(name: str, like: Any, field: str, type_name: str) -> dict[str, Any]:
    only = {
        "name": field,
        "number": like.DESCRIPTOR.fields_by_name[field].number,
        "type": descriptor_pb2.FieldDescriptorProto.TYPE_MESSAGE,
        "type_name": f".{type_name}",
    }
    return {"name": name, "field": [only]}


def _part_class() -> Any:
    ledger = agent_pb2.CpuLedger.DESCRIPTOR.full_name
    messages: list[Any] = [
        _holder("Measurement", agent_pb2.Measurement, "cpus", ledger),
        _holder("Part", agent_pb2.PolicyReport, "measurement", f"{_PACKAGE}.Measurement"),
    ]
    file = descriptor_pb2.FileDescriptorProto(
        name="fleetprof/merged.proto",
        package=_PACKAGE,
        syntax="proto3",
        dependency=[agent_pb2.DESCRIPTOR.name],
        message_type=messages,
    )
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(added.message_types_by_name["Part"])


_Part = _part_class()


def merged_ledger(part: bytes) -> agent_pb2.CpuLedger:
    """Of a PolicyReport that we serialised. A count is zero only if it is on every CPU."""
    ledger: agent_pb2.CpuLedger = _Part.FromString(part).measurement.cpus
    return ledger
