"""What each part of sampling costs, and where each figure came from."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from importlib import resources
from typing import Any, Self

FILE_NAME = "costs.json"

BENCHMARK, THIS_HOST = "benchmark", "this host"


@dataclass(frozen=True)
class Costs:
    """costs.json says what each one is."""

    tick_ns: float
    filter_ns: float
    sample_ns: float
    frame_ns: float
    cold_factor: float
    stream_bpf_ns: float
    stream_agent_ns: float
    new_stack_ns: float
    new_frame_ns: float
    known_frame_ns: float
    interval_ns: float
    idle_ns_per_s: float
    start_ns: float
    write_stack_ns: float
    write_frame_ns: float
    write_function_ns: float
    write_timestamp_ns: float
    stack_bytes: float
    frame_bytes: float
    function_bytes: float
    timestamp_bytes: float
    table_frame_ns: float
    otlp_size_ratio: float
    otlp_timestamp_bytes: float
    origins: Mapping[str, str] = field(default_factory=dict)
    """For each cost above, a key of `sources`."""
    sources: Mapping[str, str] = field(default_factory=dict)

    def with_values(self, values: Mapping[str, float], origin: str, source: str) -> Self:
        changes: dict[str, Any] = dict(values)
        return replace(
            self,
            origins={**self.origins, **dict.fromkeys(values, origin)},
            sources={**self.sources, origin: source},
            **changes,
        )


NAMES = tuple(each.name for each in fields(Costs) if each.type is float)


def stored_costs() -> Costs:
    return parse_costs(resources.files(__package__).joinpath(FILE_NAME).read_text(encoding="utf-8"))


def parse_costs(text: str) -> Costs:
    document = json.loads(text)
    entries = document["costs"]
    return Costs(
        origins={name: entries[name]["from"] for name in NAMES},
        sources=document["sources"],
        **{name: entries[name]["value"] for name in NAMES},
    )
