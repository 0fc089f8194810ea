"""An agent's notices and culprits, as a tenant reads them.

An agent words its messages for whoever runs it. They advise flags and sysctls, and may quote the
node's paths and errors. A tenant gets one unchanged only if its reason is listed here as being
about the tenant's own workload, so a new reason discloses nothing until someone has thought of it.
"""

from fleetprof.api import agent_pb2
from fleetprof.api.caps import Caps
from fleetprof.api.policy import MAX_STACK_DEPTH
from fleetprof.api.reasons import FailureReason, NoticeReason, StackReason
from fleetprof.verdict.capped import ASK, raise_cap

_AS_THEY_ARE = frozenset(
    {
        StackReason.DEBUG_FILE_UNUSABLE,
        StackReason.NO_FRAME_POINTERS,
        StackReason.NO_SYMBOLS,
        StackReason.NO_UNWIND_INFO,
        FailureReason.NODE_FULL,
        FailureReason.OUTSIDE_NAMESPACE,
        StackReason.PERF_MAP_INCOMPLETE,
        StackReason.PERF_MAP_MISSING,
        StackReason.PERF_MAP_STALE,
        NoticeReason.PROFILE_NOT_WRITTEN,
        StackReason.PYTHON_UNSUPPORTED,
        StackReason.RUNTIME_NOT_READ,
        StackReason.RUNTIME_UNSUPPORTED,
        StackReason.SLEEPER_NOT_READ,
        StackReason.STACK_NOT_KEPT,
        StackReason.SYMBOL_CACHE_FULL,
        StackReason.SYMBOLS_NOT_READY,
        StackReason.SYMBOLS_UNREADABLE,
        StackReason.TABLE_NOT_READY,
        NoticeReason.TARGET_MISSING,
        StackReason.TRUNCATED,
        StackReason.UNKNOWN_CODE,
        StackReason.UNREADABLE_STACK,
        StackReason.UNSUPPORTED_RULE,
        StackReason.UNWIND_TABLE_FAILED,
    }
)
_FRAME_POINTERS = "Build with -fno-omit-frame-pointer"
_MORE_MAP_MEMORY = f"{ASK} give the agents more map memory"
_REWORDED: dict[str, str] = {
    StackReason.AGENT_MEMORY_LOW: f"The agent has too little memory to read it: {ASK} raise its "
    "limit.",
    FailureReason.AGENT_TOO_OLD: "The node's agent is too old for this spec. Leave out its "
    f"newest fields, or {ASK} upgrade the agent.",
    StackReason.DEBUGINFOD_FAILED: "Some of its functions have no names: the cluster's "
    "debuginfod failed, and is asked again. `fleetprof report --symbols` can name them from its "
    "debug file.",
    NoticeReason.DEPTH_LIMITED: "The node's kernel cuts stacks short of sampling.stackDepth: "
    f"{ASK} run one with BTF.",
    StackReason.FILE_NOT_HELD: "Its file could not be had: the process ended first, or the agent "
    f"may not open it. If the process is long-lived, {ASK} check the agent's capabilities.",
    NoticeReason.FRAME_POINTERS_ONLY: "This node follows only frame pointers: unwinding by table "
    f"is for x86-64. {_FRAME_POINTERS}, and set sampling.unwind to FramePointer.",
    NoticeReason.MAP_MEMORY_LIMITED: "It holds fewer distinct stacks than collection.maxStacks, "
    "since that is this namespace's share of the node's map memory. Lower maxStacks in its other "
    f"policies, or {_MORE_MAP_MEMORY}.",
    NoticeReason.NO_BTF: "The node's kernel has no BTF, so stacks follow only frame pointers. "
    f"{_FRAME_POINTERS}, or {ASK} run a kernel with BTF.",
    NoticeReason.NO_INOTIFY: f"New pods are sampled late on this node: {ASK} raise its limits on "
    "inotify.",
    StackReason.NO_TABLE_MEMORY: "Its unwind table does not fit in this namespace's share of the "
    f"node's map memory. {_FRAME_POINTERS}, narrow the target, or {_MORE_MAP_MEMORY}.",
    NoticeReason.NOISY_CALIBRATION: "The node is too noisy for a clean reading of what sampling "
    "costs. The agent keeps trying.",
    FailureReason.OFF_CPU_NEEDS_BTF: "OffCPU needs a kernel with BTF, and this node's has none. "
    f"Take OffCPU out of spec.profiles, or {ASK} run one.",
    FailureReason.PODS_NOT_FOLLOWED: "The agent can't follow the node's pods, so new ones are "
    f"not sampled: {ASK} check that it reaches the API server.",
    StackReason.PYTHON_NEEDS_BTF: "It has only native frames, since the node's kernel has no "
    f"BTF: {ASK} run one with BTF.",
    StackReason.PYTHON_NOT_LOADED: "It has only native frames, since the node did not load the "
    f"programs that read Python frames: {ASK} look at the agent's log.",
    StackReason.RUNTIME_NEEDS_BTF: "It has only native frames, since the node's kernel has no "
    f"BTF: {ASK} run one with BTF.",
    StackReason.RUNTIME_NOT_LOADED: "It has only native frames, since the node did not load the "
    f"programs that read its language's: {ASK} look at the agent's log.",
    NoticeReason.RATE_LIMITED: "The node's kernel allows less than sampling.frequencyHz. Lower "
    f"that, or {ASK} raise the kernel's limit.",
    StackReason.SYMBOLS_DELAYED: "It waits its turn to be read, at the pace that the node allows "
    "and that namespaces share evenly. That passes, and sooner with fewer new binaries among the "
    "targets.",
    StackReason.SYMBOLS_OVER_BUDGET: "It waits to be read at the pace that this policy's budget "
    "allows. That passes, and sooner with fewer new binaries among the targets, or a higher "
    "budget.maxCPUTax if the cluster's cap allows one.",
    StackReason.PYTHON_NOT_INSPECTED: "It has only native frames until the agent has read which "
    f"build of CPython it runs. If that lasts, raise budget.maxCPUTax, or {ASK} look at the "
    "agent's log.",
}
_OF_THE_NODE = frozenset(
    {
        StackReason.DEBUG_FILE_UNUSABLE,
        StackReason.DEBUGINFOD_FAILED,
        StackReason.SYMBOL_CACHE_FULL,
        StackReason.SYMBOLS_DELAYED,
        StackReason.SYMBOLS_UNREADABLE,
        NoticeReason.UNWIND_MEMORY_FULL,
        StackReason.UNWIND_TABLE_FAILED,
    }
)
"""As notices, these may be a neighbour's. Where a tenant's own stacks suffer, a culprit says so."""


def for_tenant(reason: str, message: str) -> str:
    if reason in _AS_THEY_ARE:
        return message
    return _REWORDED.get(reason) or (
        f"The node's agent has a problem ({reason}) that no policy can mend: {ASK} look at its "
        "ProfilingNode and its log."
    )


def reword_for_tenant(report: agent_pb2.PolicyReport, caps: Caps) -> None:
    """In place."""
    for index in reversed(range(len(report.notices))):
        notice = report.notices[index]
        if notice.reason in _OF_THE_NODE:
            del report.notices[index]
        else:
            notice.message = for_tenant(notice.reason, notice.message)
    for culprit in report.measurement.quality.culprits:
        culprit.message = for_tenant(culprit.reason, culprit.message)
        if (
            culprit.reason == StackReason.TRUNCATED
            and caps.max_depth <= report.stack_depth < MAX_STACK_DEPTH
        ):
            remedy = raise_cap("sampling.stackDepth", caps.max_depth)
            culprit.message = f"Its stacks are cut short: {remedy}."
