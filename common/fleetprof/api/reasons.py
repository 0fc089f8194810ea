"""The reasons that conditions, notices and Events carry, each with its meaning and remedy.

docs/reference/reasons.md is generated from these docstrings. A reason travels as a plain string,
so a peer of another release may send one that is not here.
"""

from enum import StrEnum


class ReadyReason(StrEnum):
    """Ready, Reconciling and Stalled share one reason: a state, a node's failure, or one of these.

    With any but the first three, the policy is Stalled.
    """

    PROGRESSING = "Progressing"
    """The policy is new or edited. Within two minutes it is in force, or stalls with a cause."""
    NODES_JOINING = "NodesJoining"
    """The first nodes have just matched, and their agents are awaited."""
    NO_NODES = "NoNodes"
    """No node with an agent matches `nodeSelector` and `nodeNames`."""
    AGENT_MISSING = "AgentMissing"
    """A node has had no agent for two minutes. If its pod runs, its log says why it can't connect.
    To leave the node out, change `agent.nodeSelector`."""
    AGENT_STUCK = "AgentStuck"
    """An agent reports, but has not applied the policy. Read its log, and delete its pod."""
    NAMESPACES_UNREADABLE = "NamespacesUnreadable"
    """The operator may not list and watch namespaces. `helm upgrade` restores its role."""
    INVALID_SPEC = "InvalidSpec"
    """The operator can't read the spec, as when the CRD is newer. The last good generation keeps
    running. Finish the upgrade, or remove the newer field."""
    TOO_MANY_POLICIES = "TooManyPolicies"
    """Delete one of the namespace's policies, or raise `tenants.maxPolicies`."""
    PROFILE_NOT_ALLOWED = "ProfileNotAllowed"
    """Remove that kind of profile, or add it to `tenants.profiles`."""
    SPEC_TOO_LARGE = "SpecTooLarge"
    """A tenant's target is over 8 KB. Shorten its lists and selectors."""
    UNSPECIFIED = "Unspecified"
    """The agent gave no usable reason. Read its log."""


class FailureReason(StrEnum):
    """Why a policy can't run on a node, which makes it Stalled. The agent keeps trying."""

    NO_PRIVILEGES = "NoPrivileges"
    """The kernel refused `bpf` or `perf_event_open`. Restore `agent.capabilities`, or set
    `agent.privileged`."""
    BCC_MISSING = "BCCMissing"
    """Use an image built from the Containerfile. On a host, install `python3-bpfcc` and
    `libbpf1`."""
    COMPILE_FAILED = "CompileFailed"
    """The compiler died, often of the memory limit. Raise it."""
    PROGRAM_REFUSED = "ProgramRefused"
    """The kernel can't run the BPF programs. On Linux 5.15 or later, report it as a bug."""
    KERNEL_ERROR = "KernelError"
    """The kernel refused something else. Run `fleetprof doctor` on the node."""
    NO_PERF_EVENTS = "NoPerfEvents"
    """The node has no perf events, as under gVisor. Keep the agent off it."""
    UNSUPPORTED_ARCHITECTURE = "UnsupportedArchitecture"
    """The node is neither x86-64 nor aarch64. Keep the agent off it."""
    NO_CGROUP_V2 = "NoCgroupV2"
    """Only `pids` and a plain `all` work. Boot with `systemd.unified_cgroup_hierarchy=1`."""
    CGROUP_NAMESPACE = "CgroupNamespace"
    """The agent sees only its own cgroups. Give it the node's `/sys/fs/cgroup` and
    `--cgroup-root /`, as the chart does."""
    PID_NAMESPACE = "PIDNamespace"
    """The agent can't see the processes that it would sample. Give it `hostPID`."""
    CGROUP_ROOT_MISSING = "CgroupRootMissing"
    """The agent's cgroup root does not exist. Correct `agent.cgroupRoot`."""
    POD_CGROUPS_NOT_FOUND = "PodCgroupsNotFound"
    """See that `agent.cgroupRoot` holds the kubelet's cgroups, and that the kubelet and the
    runtime use one cgroup driver."""
    NO_KUBERNETES_API = "NoKubernetesAPI"
    """The policy names pods, and the agent is not in a pod. Use the chart, or target cgroups."""
    PODS_NOT_FOLLOWED = "PodsNotFollowed"
    """The agent can't list and watch pods. If it once could, this is only a notice, and it goes on
    with the pods last known."""
    NODE_FULL = "NodeFull"
    """The node has 32 policies sampling, 8,192 cgroups and PIDs, or no map memory left for a
    tenant. Suspend, delete or narrow a policy."""
    OFF_CPU_NEEDS_BTF = "OffCPUNeedsBTF"
    """`OffCPU` needs a kernel with `CONFIG_DEBUG_INFO_BTF`, and no `lockdown=confidentiality`."""
    AGENT_TOO_OLD = "AgentTooOld"
    """The spec has a field or value that the agent doesn't know. Finish the upgrade."""
    OUTSIDE_NAMESPACE = "OutsideNamespace"
    """The agent was sent a tenant's policy that targets no pods. The operator never does that:
    check what the agent is connected to."""


class NoticeReason(StrEnum):
    """Sampling goes on. These are in Ready's message, or in a ProfilingNode's `problems`."""

    TARGET_MISSING = "TargetMissing"
    """Part of the target doesn't exist, has exited, is excluded, or is outside the cgroup root."""
    RATE_LIMITED = "RateLimited"
    """The rate is held to three quarters of `kernel.perf_event_max_sample_rate`. Raise that."""
    DEPTH_LIMITED = "DepthLimited"
    """Without BTF, `kernel.perf_event_max_stack` limits user stacks. Raise it."""
    KERNEL_DEPTH_LIMITED = "KernelDepthLimited"
    """`kernel.perf_event_max_stack` limits kernel stacks. Raise it."""
    MAP_MEMORY_LIMITED = "MapMemoryLimited"
    """`maxStacks` or `bufferPages` is held below the spec. Raise `agent.maxMapMemory`."""
    UNWIND_MEMORY_FULL = "UnwindMemoryFull"
    """Unwind tables don't fit. Raise `agent.maxMapMemory`, and the memory limit with it."""
    NO_INOTIFY = "NoInotify"
    """New pods and cgroups are sampled up to 25 s late. Raise `fs.inotify.max_user_watches` and
    `max_user_instances`, and restart the agent."""
    NO_BTF = "NoBTF"
    """The kernel has no BTF, or is locked down. Stacks follow only frame pointers, and a reused
    PID or an exec can be noticed late."""
    FRAME_POINTERS_ONLY = "FramePointersOnly"
    """The node is not x86-64. Build with `-fno-omit-frame-pointer`, and set
    `unwind: FramePointer`."""
    LEDGER_IMBALANCE = "LedgerImbalance"
    """Ticks went astray in the kernel, and count as `missed`. If it lasts, report it as a bug."""
    SLEEPERS_NOT_FOUND = "SleepersNotFound"
    """The kernel would not list the threads that are blocked already, so OffCPU shows a thread
    only from its next block on. Report it as a bug, with the message."""
    NOISY_CALIBRATION = "NoisyCalibration"
    """The cost of a tick has no clean reading yet, since the node's CPUs are overloaded or the
    agent has a CPU limit. Remove the limit, or wait for a quieter moment."""
    PROFILE_NOT_WRITTEN = "ProfileNotWritten"
    """The disk under `agent.stateDir` is full, read-only or failing. No restart is needed once it
    is mended."""
    STATE_NOT_WRITABLE = "StateNotWritable"
    """The same, as the node's problem."""
    NEWER_STATE = "NewerState"
    """The agent was rolled back, and has set a later release's file aside. Upgrade it again."""


class BudgetReason(StrEnum):
    """The reasons of OverBudget, SamplesDropped and Throttled, beside the budget itself."""

    WITHIN_BUDGET = "WithinBudget"
    """The figure is below its budget, or equal to it."""
    NOT_THROTTLED = "NotThrottled"
    """No node is held below the spec for a budget."""
    NO_RATE_FITS = "NoRateFits"
    """The lowest rate is still over the budget. Raise it, or lengthen `collection.interval`."""
    MAP_FULL = "MapFull"
    """There were more distinct stacks than `maxStacks`, or than the node's map holds."""
    BUFFER_FULL = "BufferFull"
    """New stacks, or in Stream mode samples, came faster than the agent read them."""
    MISSED = "Missed"
    """The kernel withheld timer ticks. Lower the rate."""
    UNWRITTEN = "Unwritten"
    """The node's disk refused the profile. The message says why."""
    NOT_MEASURED = "NotMeasured"
    """A node has not finished one interval of this generation. Wait."""
    NOT_REPORTED = "NotReported"
    """A node has not reported this generation in force in the last three intervals."""
    MEASUREMENT_STALE = "MeasurementStale"
    """A node's last measurement is over three intervals old. Check its agent."""
    NOT_CALIBRATED = "NotCalibrated"
    """A node is too busy to measure what a timer interrupt costs, and tries again at each interval.
    Sampling goes on, and `Throttle` and `Suspend` act on a low estimate meanwhile."""


class SpecReason(StrEnum):
    """The reasons of AliasingRisk and Capped."""

    ROUND_FREQUENCY = "RoundFrequency"
    """The rate keeps step with timers of 100, 250, 300 or 1000 Hz. Use the prime that the message
    names."""
    OUT_OF_STEP = "OutOfStep"
    """The rate is safe."""
    ABOVE_CAP = "AboveCap"
    """A tenant's policy runs at the caps. The message lists each field that differs."""
    WITHIN_CAPS = "WithinCaps"
    """A tenant's policy runs as written."""


class StackReason(StrEnum):
    """Why stacks are incomplete or frames have no names, in a node's `quality.culprits`."""

    TRUNCATED = "Truncated"
    """Stacks are deeper than `sampling.stackDepth`. Raise it."""
    TABLE_NOT_READY = "TableNotReady"
    """The binary's unwind table had not come when the profile had to be written. Wait."""
    STACK_NOT_KEPT = "StackNotKept"
    """Stacks had to wait for that table, and were too many or too deep to keep. Profile again."""
    SLEEPER_NOT_READ = "SleeperNotRead"
    """A thread that was blocked already woke too soon, or its memory could not be read."""
    UNWIND_TABLE_FAILED = "UnwindTableFailed"
    """Its table could not be built, and the message says why. Build it with frame pointers."""
    NO_TABLE_MEMORY = "NoTableMemory"
    """Its table doesn't fit. Raise `agent.maxMapMemory`."""
    NO_UNWIND_INFO = "NoUnwindInfo"
    """It doesn't describe some of its code. Build it with `-fasynchronous-unwind-tables`."""
    UNSUPPORTED_RULE = "UnsupportedRule"
    """It describes a frame in a way that a table can't hold, as some assembly does."""
    UNREADABLE_STACK = "UnreadableStack"
    """A caller's frame was not in memory."""
    NO_FRAME_POINTERS = "NoFramePointers"
    """The chain of frame pointers broke. Set `unwind: Auto`; for Erlang, `+JPperf map`."""
    UNKNOWN_CODE = "UnknownCode"
    """The calling code was unmapped, or the process ended before the agent saw it."""
    NO_SYMBOLS = "NoSymbols"
    """The binary is stripped. Provide debug files, or use `fleetprof report --symbols`."""
    SYMBOLS_NOT_READY = "SymbolsNotReady"
    """It was being read, or waiting its turn."""
    SYMBOLS_DELAYED = "SymbolsDelayed"
    """Reading it waits for room under the node's ceiling. Wait, or raise `agent.maxNodeTax`."""
    SYMBOLS_OVER_BUDGET = "SymbolsOverBudget"
    """Reading it waits for room in the policy's budget. Wait, or raise `budget.maxCPUTax`."""
    SYMBOLS_UNREADABLE = "SymbolsUnreadable"
    """It is corrupt, too large, overwritten, or on a file system that doesn't answer. Use
    `fleetprof report --symbols` with a sound copy."""
    SYMBOL_CACHE_FULL = "SymbolCacheFull"
    """Its symbols had to make room for others. Target fewer distinct binaries."""
    FILE_NOT_HELD = "FileNotHeld"
    """The process ended before its file was opened, or the agent may not open it."""
    AGENT_MEMORY_LOW = "AgentMemoryLow"
    """Reading it takes more than the agent's memory limit leaves. Raise that."""
    DEBUG_FILE_UNUSABLE = "DebugFileUnusable"
    """Its debug file is corrupt or of another build, or a `--debug-dir` can't be opened."""
    DEBUGINFOD_FAILED = "DebuginfodFailed"
    """A server in `agent.debuginfod` failed, or sent a wrong file. It is asked again."""
    NO_KERNEL_SYMBOLS = "NoKernelSymbols"
    """The frames are in code that the kernel generated, such as BPF programs."""
    KERNEL_SYMBOLS_HIDDEN = "KernelSymbolsHidden"
    """Keep `SYSLOG` in `agent.capabilities`, and `kernel.kptr_restrict` below 2."""
    KERNEL_SYMBOLS_UNAVAILABLE = "KernelSymbolsUnavailable"
    """There is no `/proc/kallsyms`. Use a kernel with `CONFIG_KALLSYMS`."""
    PERF_MAP_MISSING = "PerfMapMissing"
    """A JIT runtime writes no perf map. Start it with the flags in the message."""
    PERF_MAP_INCOMPLETE = "PerfMapIncomplete"
    """Its perf map leaves code out, or could not be read."""
    PERF_MAP_STALE = "PerfMapStale"
    """Its perf map may not tell what the code was when it ran, so no name is taken from it."""
    PYTHON_UNSUPPORTED = "PythonUnsupported"
    """The build of CPython is not one that is read, so it has only native frames."""
    PYTHON_NEEDS_BTF = "PythonNeedsBTF"
    """Python frames need a kernel with BTF, and no `lockdown=confidentiality`."""
    PYTHON_NOT_LOADED = "PythonNotLoaded"
    """The BPF programs for Python did not compile or load. The agent tries again."""
    PYTHON_NOT_INSPECTED = "PythonNotInspected"
    """Its Python frames are left out until the agent has read which build of CPython it is."""
    RUNTIME_UNSUPPORTED = "RuntimeUnsupported"
    """This version or build of the JVM, Node.js, Ruby or PHP is not one that is read."""
    RUNTIME_NEEDS_BTF = "RuntimeNeedsBTF"
    """Their frames need a kernel with BTF, and no `lockdown=confidentiality`."""
    RUNTIME_NOT_LOADED = "RuntimeNotLoaded"
    """The BPF programs for the runtime did not compile or load. The agent tries again."""
    RUNTIME_NOT_READ = "RuntimeNotRead"
    """The process ended or changed before it was read, or its memory could not be. Profile it
    for longer, and keep `SYS_PTRACE` in `agent.capabilities`."""


class ExportReason(StrEnum):
    """The reasons of ExportFailed while it is False."""

    EXPORTING = "Exporting"
    """Nothing has been given up lately. A process that is missing may be another policy's to
    export."""
    NOT_YET_ACCEPTED = "NotYetAccepted"
    """A destination has taken none of the policy's profiles since the agent started."""
    RETRYING = "Retrying"
    """Requests have failed for 15 s or more. Nothing is lost yet."""
    CATCHING_UP = "CatchingUp"
    """What a destination missed is being sent from the node's store."""
    OPTED_OUT = "OptedOut"
    """The policy says `export: false`."""
    TENANTS_NOT_EXPORTED = "TenantsNotExported"
    """The chart's `export.tenants` is false."""


class AnswerReason(StrEnum):
    """What else a fetch may say of a node's answer."""

    REFUSED = "Refused"
    """No node was given the policy: it was invalid, or past a tenant's limits."""
    NAMESPACE_NOT_CREATED = "NamespaceNotCreated"
    """No loss: the namespace did not exist yet."""
    BAD_ANSWER = "BadAnswer"
    """The node sent something that is cut off, foreign or too large. Read its agent's log."""
    CUT_OFF = "CutOff"
    """The reply broke off before the node was heard from. Fetch again."""
    POLICY_REPLACED = "PolicyReplaced"
    """The span reaches back to a deleted policy of the same name."""
    STACKS_FOLDED = "StacksFolded"
    """There were too many stacks, so a random sample stands for the rare ones. Ask for less."""
    NO_TIMESTAMPS = "NoTimestamps"
    """Times are kept only for recent, short spans. Ask for one within the last five minutes."""
    PAUSE_UNEXPLAINED = "PauseUnexplained"
    """The node's agent is of release 0.1, which kept no cause for a pause. Finish the upgrade."""


class EventReason(StrEnum):
    """An Event has the name or the reason of the condition that changed, or one of these."""

    TAX_WITHIN_BUDGET = "TaxWithinBudget"
    """OverBudget has turned False."""
    DROPS_WITHIN_BUDGET = "DropsWithinBudget"
    """SamplesDropped has turned False."""
    TAX_UNKNOWN = "TaxUnknown"
    """The tax has gone stale, or can't be calibrated."""
    DROPS_UNKNOWN = "DropsUnknown"
    """The drop rate has gone stale."""
    THROTTLE_LIFTED = "ThrottleLifted"
    """Throttled has turned from True to False."""
    EXPORT_RECOVERED = "ExportRecovered"
    """ExportFailed has turned from True to False."""
