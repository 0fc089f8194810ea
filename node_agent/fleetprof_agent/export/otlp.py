"""Encodes a series as an OTLP request.

The messages are `v1development`, which still change between releases of opentelemetry-proto. An
interval's ledger is repeated in each of its profiles, but for the later parts of one that was cut.

Entry 0 of every table is its zero value, and no other entry is there twice.
"""

import re
from collections.abc import Iterator, Sequence

from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
    ExportProfilesServiceRequest,
)
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.profiles.v1development.profiles_pb2 import (
    Line,
    Profile,
    ProfilesDictionary,
    ValueType,
)

from fleetprof import __version__
from fleetprof.base.memo import Memo
from fleetprof.profiles.kinds import Value
from fleetprof.profiles.labels import PROCESS, STATE, Labels
from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.export.encoding import Encoded
from fleetprof_agent.export.series import Entry, Origin, Owner, Series, SeriesLabels, text

_Attribute = tuple[str, str | int | float]

_FRAME_TYPES = {
    FrameKind.PYTHON: "cpython",
    FrameKind("java"): "jvm",
    FrameKind("javascript"): "v8js",
    FrameKind("erlang"): "beam",
    FrameKind.MARKER: "",
}
"""As OpenTelemetry's conventions have them. Any other kind of frame goes by its own name."""
_SAMPLE_ATTRIBUTES = {PROCESS: "process.executable.name", STATE: "fleetprof.thread.state"}
"""So does any other label."""
_WORKLOAD_KINDS = ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job", "CronJob")
_LEDGER = (
    *("ticks", "filtered", "recorded", "dropped", "map_full", "buffer_full", "missed"),
    *("short", "thinned"),
)
_GNU_BUILD_ID = re.compile("[0-9a-f]+")
_REFUSED_BY_PYROSCOPE = re.compile("[/-]")
_PPROF_SAMPLE_BYTES, _PPROF_FRAME_BYTES = 24, 2


class _Dictionary:
    """Looking a thing up gives its index, and enters it if it is new."""

    def __init__(self, tables: ProfilesDictionary) -> None:
        self._tables = tables
        tables.string_table.append("")
        tables.mapping_table.add()
        tables.location_table.add()
        tables.function_table.add()
        tables.link_table.add()
        tables.attribute_table.add()
        tables.stack_table.add()
        self.strings, self.attributes = Memo(self._string), Memo(self._attribute)
        self.locations, self.stacks = Memo(self._location), Memo(self._stack)
        self.sample_attributes = Memo(self._sample_attributes)
        self._mappings, self._functions = Memo(self._mapping), Memo(self._function)
        self.strings[""] = self.stacks[()] = self._mappings["", ""] = self._functions["", ""] = 0

    def forget(self) -> None:
        """The tables refer back to this object, and would wait for the cycle collector."""
        vars(self).clear()

    def value_type(self, value: Value) -> ValueType:
        return ValueType(
            type_strindex=self.strings[value.name], unit_strindex=self.strings[value.unit]
        )

    def _string(self, string: str) -> int:
        if (clean := text(string)) != string:
            return self.strings[clean]
        self._tables.string_table.append(string)
        return len(self._tables.string_table) - 1

    def _attribute(self, attribute: _Attribute) -> int:
        key, value = attribute
        self._tables.attribute_table.add(key_strindex=self.strings[key], value=_any(value))
        return len(self._tables.attribute_table) - 1

    def _sample_attributes(self, labels: Labels) -> list[int]:
        pairs = labels.as_dict().items()
        return [self.attributes[_SAMPLE_ATTRIBUTES.get(name, name), value] for name, value in pairs]

    def _mapping(self, file: tuple[str, str]) -> int:
        binary, build_id = file
        # A whole file loaded at 0, so that an address is an offset into that file.
        mapping = self._tables.mapping_table.add(
            memory_limit=(1 << 64) - 1, filename_strindex=self.strings[binary]
        )
        if build_id:
            maker = "gnu" if _GNU_BUILD_ID.fullmatch(build_id) else "go"
            key = f"process.executable.build_id.{maker}"
            mapping.attribute_indices.append(self.attributes[key, build_id])
        return len(self._tables.mapping_table) - 1

    def _function(self, function: tuple[str, str]) -> int:
        table, name, file = self._tables.function_table, *map(self.strings.__getitem__, function)
        # Parca reads the entry before the one that a line points to, so that says the same.
        table.add(name_strindex=name, system_name_strindex=name, filename_strindex=file)
        table.add(name_strindex=name, filename_strindex=file)
        return len(table) - 1

    def _location(self, frame: Frame) -> int:
        location = self._tables.location_table.add(
            mapping_index=self._mappings[frame.binary, frame.build_id],
            address=frame.offset,
            lines=[Line(function_index=self._functions[frame.name, frame.file], line=frame.line)],
        )
        if frame_type := _FRAME_TYPES.get(frame.kind, frame.kind.value):
            location.attribute_indices.append(self.attributes["profile.frame.type", frame_type])
        return len(self._tables.location_table) - 1

    def _stack(self, locations: tuple[int, ...]) -> int:
        self._tables.stack_table.add(location_indices=locations)
        return len(self._tables.stack_table) - 1


def labels(origin: Origin, owner: Owner) -> SeriesLabels:
    return tuple((key, value) for key, value in _of_resource(origin, owner) if value)


def encode(origin: Origin, series: Series, id: bytes) -> Encoded:
    request, interval = ExportProfilesServiceRequest(), origin.interval
    dictionary = _Dictionary(request.dictionary)
    resource = request.resource_profiles.add()
    for key, value in series.labels:
        resource.resource.attributes.add(key=key, value=_any(value))
    scope = resource.scope_profiles.add()
    scope.scope.name, scope.scope.version = "fleetprof", __version__
    profile = scope.profiles.add(
        profile_id=id,
        time_unix_nano=interval.start_ns,
        duration_nano=interval.duration_ns,
        attribute_indices=[dictionary.attributes[each] for each in _of_interval(origin)],
    )
    type = interval.kind.type
    profile.sample_type.CopyFrom(dictionary.value_type(type.values[0]))
    # Parca wants a period's type in any case, and Pyroscope tells off-CPU by a period of 0.
    profile.period_type.CopyFrom(dictionary.value_type(type.period or type.values[0]))
    profile.period = round(1e9 / interval.frequency_hz) if type.is_periodic else 0
    _add_samples(profile, series.entries, dictionary, type.is_periodic)
    # Pyroscope's limits count it as pprof, where no two samples share a stack.
    frames = sum(len(each.stack.frames) for each in series.entries)
    growth = _PPROF_FRAME_BYTES * (frames - sum(map(len, dictionary.stacks)))
    dictionary.forget()
    body = request.SerializeToString()
    return Encoded(body, len(body) + growth + _PPROF_SAMPLE_BYTES * len(series.entries))


def _add_samples(
    profile: Profile, entries: Sequence[Entry], dictionary: _Dictionary, is_periodic: bool
) -> None:
    first_ns = profile.time_unix_nano
    last_ns = first_ns + max(profile.duration_nano - 1, 0)
    location_of = dictionary.locations.__getitem__
    for stack, value, events in entries:
        sample = profile.samples.add(
            stack_index=dictionary.stacks[tuple(map(location_of, stack.frames))],
            attribute_indices=dictionary.sample_attributes[stack.labels],
        )
        if not events:
            sample.values.append(value)
            continue
        # The spec wants each time within the profile's, and a block may have begun before it.
        sample.timestamps_unix_nano.extend([min(max(e[0], first_ns), last_ns) for e in events])
        # A time with no value counts as 1. Pyroscope refuses periodic samples that have both.
        if not is_periodic:
            sample.values.extend([each[2] for each in events])


def _any(value: str | int | float) -> AnyValue:
    if isinstance(value, str):
        return AnyValue(string_value=text(value))
    return AnyValue(int_value=value) if isinstance(value, int) else AnyValue(double_value=value)


def _of_interval(origin: Origin) -> Iterator[_Attribute]:
    interval = origin.interval
    if origin.has_ledger:
        for name in _LEDGER:
            yield f"fleetprof.ledger.{name}", getattr(interval.ledger, name)
        yield "fleetprof.ceded", origin.ceded
    for name in interval.kind.type.rate_fields:
        yield f"fleetprof.{name}", getattr(interval, name)
    if interval.cpu_tax is not None:
        yield "fleetprof.cpu_tax", float(interval.cpu_tax)


def _of_resource(origin: Origin, owner: Owner) -> Iterator[tuple[str, str]]:
    yield "service.name", owner.service
    yield "k8s.cluster.name", origin.cluster
    yield "k8s.node.name", origin.node
    yield "fleetprof.policy", origin.policy
    # Here, and as text, because that is all that some backends let a query select by.
    yield "fleetprof.lossy", "true" if origin.is_lossy else ""
    if pod := owner.pod:
        yield "service.namespace", pod.namespace
        yield "k8s.namespace.name", pod.namespace
        yield "k8s.pod.name", pod.name
        yield "k8s.pod.uid", owner.pod_uid
        yield "k8s.container.name", pod.container
        yield "container.id", owner.container_id
        yield "fleetprof.revision", pod.revision
        if pod.workload_kind in _WORKLOAD_KINDS:
            yield f"k8s.{pod.workload_kind.lower()}.name", pod.workload
    for key, value in owner.labels:
        yield f"k8s.pod.label.{_REFUSED_BY_PYROSCOPE.sub('_', key)}", value
