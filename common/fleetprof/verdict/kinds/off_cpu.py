"""OffCPU in figures and words: the ledger of blocks, the thinning, and what would fit a budget.

A block is one stay of a thread off the CPU. Thinning records one block in N, and weights it by N.
"""

import math

from fleetprof.api.agent_pb2 import Measurement, PolicyReport
from fleetprof.api.caps import Caps
from fleetprof.api.policy import PolicySpec
from fleetprof.api.status import OffCpu
from fleetprof.api.units import format_percent
from fleetprof.verdict.capped import raise_cap
from fleetprof.verdict.figures import Limits, block_ledger_of, dropped_of, storable, target_slowdown
from fleetprof.verdict.fitting import fixed_ns, off_cpu_ns

ledger = block_ledger_of


def kernel_ns(measurement: Measurement) -> int | None:
    return off_cpu_ns(measurement) if measurement.HasField("off_cpu") else None


def status_fields(report: PolicyReport) -> dict[str, object]:
    if not report.measurement.HasField("off_cpu"):
        return {}
    blocks = ledger(report.measurement)
    figures = OffCpu(
        one_in=storable(report.one_in or report.measurement.off_cpu.one_in),
        blocks=storable(blocks.ticks),
        filtered=storable(blocks.filtered),
        short=storable(blocks.short),
        thinned=storable(blocks.thinned),
        recorded=storable(blocks.recorded),
        dropped=dropped_of(blocks),
    )
    return {"off_cpu": figures}


def share_of_blocks(one_in: int) -> str:
    return f"one block in {one_in}" if one_in > 1 else "every block"


def setting(spec: PolicySpec, frequency_hz: int) -> str:
    return f"for blocks of {spec.off_cpu.min_block} or more"


def measured_at(measurement: Measurement, frequency_hz: int) -> str:
    one_in = measurement.off_cpu.one_in
    return f"on {share_of_blocks(one_in)}" if one_in else ""


def lowered_to(report: PolicyReport) -> str:
    is_lower = report.one_in > report.measurement.off_cpu.one_in > 0
    return share_of_blocks(report.one_in) if is_lower else ""


def is_throttled(spec: PolicySpec, report: PolicyReport) -> bool:
    return report.one_in > 1


def throttling(spec: PolicySpec, report: PolicyReport) -> str:
    return f"records {share_of_blocks(report.one_in) if report.one_in > 1 else 'fewer blocks'}"


def suspension(spec: PolicySpec) -> str:
    return "records nothing"


def would_fit(
    spec: PolicySpec, measurement: Measurement, frequency_hz: int, caps: Caps | None
) -> str:
    """Thinning saves the reading of stacks, and the agent's work on them."""
    limits, cost, off_cpu = Limits.of(spec), measurement.cost, measurement.off_cpu
    kept_ns = cost.interrupt_ns + cost.bpf_ns + fixed_ns(measurement) - off_cpu.stacks_ns
    spare_ns = limits.max_cpu_tax * measurement.capacity_ns - kept_ns
    needs = [(off_cpu.stacks_ns + cost.agent_work_ns, spare_ns)]
    least = f"cost {format_percent(max(kept_ns, 0) / measurement.capacity_ns)}"
    if spare_ns > 0 and target_slowdown(measurement) is not None:
        own_ns = max(measurement.target_cpu_ns - off_cpu.stacks_ns, 1)
        kept_ns = max(cost.on_targets_ns - off_cpu.stacks_ns, 0)
        needs.append((off_cpu.stacks_ns, limits.max_target_slowdown * own_ns - kept_ns))
        least = f"slow the targets by {format_percent(kept_ns / own_ns)}"
    if any(spare_ns <= 0 for _, spare_ns in needs):
        return (
            "Recording fewer blocks cannot fit, since every context switch has a cost, and with "
            f"no block recorded the policy would still {least}: raise the budget, or take OffCPU "
            "out of profiles."
        )
    one_in = math.ceil(max(off_cpu.one_in, 1) * max(spent / spare for spent, spare in needs))
    how = "" if spec.budget.action == "Throttle" else ": set budget.action to Throttle"
    return f"Recording {share_of_blocks(max(one_in, 2))} would fit{how}."


def drop_remedy(spec: PolicySpec, report: PolicyReport, map_bytes: int, caps: Caps | None) -> str:
    blocks, collection = block_ledger_of(report.measurement), spec.collection
    if blocks.missed > max(blocks.map_full, blocks.buffer_full):
        return "No setting of the policy will help: see LedgerImbalance in the node's status."
    enlarge = f"raise collection.maxStacks above {report.max_stacks or collection.max_stacks}"
    if is_streamed := collection.mode == "Stream":
        pages = report.buffer_pages or collection.buffer_pages
        enlarge = f"raise collection.bufferPages above {pages}"
    if caps and collection.max_stacks >= caps.max_stacks:
        enlarge = raise_cap("collection.maxStacks", caps.max_stacks)
    if blocks.map_full >= blocks.buffer_full:
        remedies = ["narrow the target" if is_streamed else enlarge, "raise offCPU.minBlock"]
        if caps is None:
            remedies.append(
                "if tens of thousands of threads are blocked at once, exclude some or raise the "
                "agent's --max-map-memory"
            )
    elif is_streamed:
        remedies = [enlarge, "raise offCPU.minBlock", "narrow the target"]
    else:
        remedies = ["lower sampling.stackDepth", "narrow the target"]
    words = ", or ".join(remedies)
    return f"{words[0].upper()}{words[1:]}."
