"""What a forecast rests on, and what is wrong with the plan, in words."""

from collections.abc import Iterator

from fleetprof.api.units import format_percent
from fleetprof.verdict.fitting import WARM_HZ
from fleetprof_client.planning import memory, model
from fleetprof_client.planning.costs import BENCHMARK, THIS_HOST
from fleetprof_client.planning.forecast import Forecast

_ELSEWHERE = "another machine's costs; may be 3x off"


def bases(plan: Forecast) -> dict[str, str]:
    """For each kind of figure, what to say beside it. Every one is a prediction."""
    fleet, loads = plan.fleet, [policy.load for policy in plan.policies]
    here = plan.costs.origins["tick_ns"] == THIS_HOST
    measured = "costs measured here" if here else _ELSEWHERE
    mixed = "in part another machine's costs, which may be 3x off" if here else _ELSEWHERE
    bpf = mixed if any(load.hz < WARM_HZ for load in loads) else measured
    found = {
        "interrupt": measured,
        "bpf": bpf,
        "agent": mixed,
        "fixed": _ELSEWHERE,
        "tax": mixed,
        "slowdown": bpf,
        "compressed": "from a synthetic profile",
        "memory": "",
    }
    if plan.unwinder == "Dwarf":
        for figure in ("bpf", "tax", "slowdown"):
            found[figure] = mixed
        found["memory"] = "without unwind tables"
    if fleet.export == "otlp":
        found["compressed"] = f"estimate, scaled from pprof; {found['compressed']}"
    return found


def assumptions(plan: Forecast) -> Iterator[str]:
    fleet, sources = plan.fleet, plan.costs.sources
    yield (
        f"CPUs are {format_percent(fleet.busy)} busy (--busy), and a policy's targets take "
        f"{format_percent(fleet.target_share)} of that (--target-share), or all of it with "
        "target.all. Every policy runs on every node, at the rate that it asks for."
    )
    depth = (
        f"{fleet.frames} frames, or stackDepth if less"
        if fleet.frames
        else f"as deep as is kept, or {model.USUAL_FRAMES} frames at the default stackDepth"
    )
    yield (
        f"The targets on a host have {fleet.stacks:,.0f} distinct stacks (--stacks), equally "
        f"likely, each {depth} (--frames), with no kernel frames."
    )
    yield (
        "Raw is 8 bytes for each frame of each sample, which no mode sends. Compressed is one "
        f"gzipped profile for each interval, with up to {model.FUNCTIONS:,} functions."
    )
    if THIS_HOST in sources:
        yield (
            f"The costs of a tick, a sample and a new stack were {sources[THIS_HOST]}. The rest "
            f"(cold caches under {WARM_HZ} Hz, known stacks, encoding, the fixed overhead) "
            f"are from {sources[BENCHMARK]}."
        )
    else:
        yield (
            f"Costs are from {sources[BENCHMARK]}. The cost of a tick differs threefold between "
            "like machines: for yours, add --measure on one of the nodes."
        )
    if plan.unwinder == "Dwarf":
        source = sources[plan.costs.origins["table_frame_ns"]]
        yield f"With Auto or Dwarf, every frame is unwound by table, at a cost from {source}."
    else:
        yield "Stacks follow frame pointers, as under unwind: FramePointer."
    if fleet.export == "otlp":
        source = sources[plan.costs.origins["otlp_size_ratio"]]
        yield (
            f"The size of OTLP is {source}. The tax leaves out the CPU time of encoding and "
            "sending it, which an agent measures and reports."
        )


def warnings(plan: Forecast) -> Iterator[str]:
    for policy in plan.policies:
        if policy.over_budget:
            remedy = (
                f"sampling.frequencyHz: {policy.advised_hz} would fit"
                if policy.advised_hz
                else "no prime rate would fit"
            )
            yield f"{policy.name} would be over its budget; {remedy}."
        if policy.drops:
            yield (
                f"{policy.name} would drop samples: an interval has about "
                f"{policy.stacks_per_interval:,.0f} distinct stacks, and maxStacks holds "
                f"{policy.max_stacks:,}."
            )
    if plan.over_ceiling:
        yield (
            f"The node's tax would be over its ceiling of {format_percent(model.NODE_CEILING)} "
            "(the agent's --max-node-tax), so the agent would throttle."
        )
    if plan.wanted_map_bytes > plan.map_bytes:
        yield (
            f"Maps and buffers would want {size(plan.wanted_map_bytes)}, and get less under the "
            f"ceiling of {memory.CEILING_BYTES >> 20}Mi (the agent's --max-map-memory)."
        )


def size(size_bytes: float) -> str:
    """In powers of 1,000, to three significant digits."""
    rounded = float(f"{size_bytes:.3g}")
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if rounded >= 10**power:
            return f"{rounded / 10**power:,g} {unit}"
    return f"{rounded:g} B"
