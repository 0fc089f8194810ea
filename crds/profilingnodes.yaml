# Generated from the models in fleetprof.api by `python -m tools.generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: profilingnodes.fleetprof.dev
spec:
  group: fleetprof.dev
  scope: Cluster
  names:
    kind: ProfilingNode
    listKind: ProfilingNodeList
    plural: profilingnodes
    singular: profilingnode
    shortNames:
    - pn
    categories:
    - fleetprof
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Kernel
      type: string
      jsonPath: .status.kernel
    - name: CPUs
      type: integer
      jsonPath: .status.onlineCPUs
    - name: Tax
      type: string
      jsonPath: .status.cpuTax
    - name: Ceiling
      type: string
      jsonPath: .status.maxCPUTax
      priority: 1
    - name: Measured
      type: date
      jsonPath: .status.measuredAt
    - name: Agent
      type: string
      jsonPath: .status.agentVersion
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: 'A ProfilingNode reports on the Node of the same name: what its kernel can do, and
          what each policy costs and loses there. There is nothing in it to edit.'
        properties:
          status:
            description: The agent's last report. Written by the operator.
            type: object
            properties:
              agentConnected:
                description: Whether the node's agent has a stream open to the operator.
                type: boolean
              agentVersion:
                description: The agent's release.
                type: string
              kernel:
                description: The kernel's release.
                type: string
              architecture:
                description: The CPU architecture.
                type: string
              onlineCPUs:
                description: The CPUs that the tax is a share of.
                type: integer
              features:
                description: What works here, such as BTF.
                type: array
                items:
                  type: string
              problems:
                description: What does not work here.
                type: array
                items:
                  type: object
                  properties:
                    reason:
                      description: The cause, as one CamelCase word.
                      type: string
                    message:
                      description: The cause and its remedy.
                      type: string
                  required:
                  - reason
                  - message
              tickCostNs:
                description: The calibrated cost of one timer interrupt, in nanoseconds.
                type: integer
              timers:
                description: 'Open timers: one for each distinct rate and online CPU.'
                type: integer
              mapBytes:
                description: Memory held by BPF maps.
                type: integer
              measuredAt:
                description: When the figures were last judged. Older than ten minutes, they are unknown.
                type: string
                format: date-time
              cpuTax:
                description: 'All that profiling cost the node in the last minute, as a share of its CPU
                  capacity: every timer once, and all of the agent''s CPU time.'
                type: string
              maxCPUTax:
                description: 'The ceiling on cpuTax: the agent''s --max-node-tax. Past it, policies are
                  throttled, the lowest priority first.'
                type: string
              microcores:
                description: The parts of the total tax, in millionths of a CPU.
                type: object
                properties:
                  interrupt:
                    description: 'Timer interrupts: ticks times the calibrated cost of one.'
                    type: integer
                  bpf:
                    description: Time that the BPF programs measured of themselves.
                    type: integer
                  agent:
                    description: CPU time of the agent and its children.
                    type: integer
                  preparation:
                    description: The part of agent that is work done once, spread out.
                    type: integer
                required:
                - interrupt
                - bpf
                - agent
                - preparation
              policies:
                description: Each policy on this node.
                type: array
                items:
                  type: object
                  properties:
                    frequencyHz:
                      description: The sampling rate in force, after any throttling.
                      type: integer
                    stackDepth:
                      description: The stack depth in force.
                      type: integer
                    targets:
                      description: The target's pods, cgroups and processes that exist.
                      type: integer
                    cpuTax:
                      description: What the policy costs, as a share of the node's CPU capacity.
                      type: string
                    targetSlowdown:
                      description: What sampling takes from the targets' threads, as a share of their
                        CPU time.
                      type: string
                    microcores:
                      description: The parts of the tax, in millionths of a CPU.
                      type: object
                      properties:
                        interrupt:
                          description: 'Timer interrupts: ticks times the calibrated cost of one.'
                          type: integer
                        bpf:
                          description: Time that the BPF programs measured of themselves.
                          type: integer
                        agent:
                          description: CPU time of the agent and its children.
                          type: integer
                        preparation:
                          description: The part of agent that is work done once, spread out.
                          type: integer
                      required:
                      - interrupt
                      - bpf
                      - agent
                      - preparation
                    dropRate:
                      description: dropped / (recorded + dropped).
                      type: string
                    samples:
                      description: What became of every tick in the last six intervals.
                      type: object
                      properties:
                        ticks:
                          description: 'Timer ticks on busy CPUs: filtered + recorded + dropped.'
                          type: integer
                        filtered:
                          description: Ticks that fell on something other than the target.
                          type: integer
                        recorded:
                          description: Samples that are in the profile.
                          type: integer
                        truncated:
                          description: Recorded samples that were cut at stackDepth.
                          type: integer
                        incomplete:
                          description: Recorded samples whose unwinding stopped early.
                          type: integer
                        dropped:
                          description: Samples that were lost, by cause.
                          type: object
                          properties:
                            mapFull:
                              description: maxStacks was reached, or the map was full.
                              type: integer
                            bufferFull:
                              description: A buffer for stacks or samples was full.
                              type: integer
                            missed:
                              description: The kernel withheld the tick, or left it unfinished.
                              type: integer
                            unwritten:
                              description: The node's disk refused their profile.
                              type: integer
                      required:
                      - ticks
                      - filtered
                      - recorded
                      - truncated
                      - incomplete
                      - dropped
                    offCPU:
                      description: Likewise for every block, with OffCPU.
                      type: object
                      properties:
                        oneIn:
                          description: 'One block in this many is looked at: 1, unless throttled.'
                          type: integer
                        blocks:
                          description: 'Times a thread left a CPU: filtered + short + thinned + recorded
                            + dropped.'
                          type: integer
                        filtered:
                          description: Blocks of something other than the target.
                          type: integer
                        short:
                          description: Blocks that ended before offCPU.minBlock.
                          type: integer
                        thinned:
                          description: Blocks that throttling passed over. Weights make up for them.
                          type: integer
                        recorded:
                          description: Blocks that are in the profile.
                          type: integer
                        dropped:
                          description: Blocks that were lost, by cause.
                          type: object
                          properties:
                            mapFull:
                              description: maxStacks was reached, or the map was full.
                              type: integer
                            bufferFull:
                              description: A buffer for stacks or samples was full.
                              type: integer
                            missed:
                              description: The kernel withheld the tick, or left it unfinished.
                              type: integer
                            unwritten:
                              description: The node's disk refused their profile.
                              type: integer
                      required:
                      - oneIn
                      - blocks
                      - filtered
                      - short
                      - thinned
                      - recorded
                      - dropped
                    quality:
                      description: How whole and well named the stacks of those intervals are.
                      type: object
                      properties:
                        complete:
                          description: The share of stacks that reach their thread's entry point.
                          type: string
                        named:
                          description: The share of frames that have a name.
                          type: string
                        stopped:
                          description: Incomplete samples, by why their unwinding stopped.
                          type: object
                          additionalProperties:
                            type: integer
                        culprits:
                          description: The binaries most to blame.
                          type: array
                          items:
                            type: object
                            properties:
                              binary:
                                description: Its path in the container; for JIT code, the process's name.
                                type: string
                              reason:
                                description: What it lacks, as one CamelCase word.
                                type: string
                              share:
                                description: The share of samples that it cuts short or leaves unnamed.
                                type: string
                              message:
                                description: The cause and its remedy.
                                type: string
                            required:
                            - binary
                            - reason
                            - share
                            - message
                      required:
                      - complete
                      - named
                    conditions:
                      description: The verdicts on this node.
                      type: array
                      items:
                        type: object
                        properties:
                          type:
                            description: What is judged, such as Ready, OverBudget or SamplesDropped.
                            type: string
                          status:
                            description: 'The verdict: True, False, or Unknown without a recent measurement.'
                            type: string
                            enum:
                            - 'True'
                            - 'False'
                            - Unknown
                          reason:
                            description: The cause, as one CamelCase word.
                            type: string
                          message:
                            description: The figures behind the verdict, and what to do about it.
                            type: string
                          observedGeneration:
                            description: The generation of the spec that was judged.
                            type: integer
                          lastTransitionTime:
                            description: When the status last changed.
                            type: string
                            format: date-time
                        required:
                        - type
                        - status
                        - reason
                        - message
                        - observedGeneration
                        - lastTransitionTime
                      x-kubernetes-list-map-keys:
                      - type
                      x-kubernetes-list-type: map
                    name:
                      description: The policy's name.
                      type: string
                    namespace:
                      description: A PodProfilingPolicy's namespace. Absent for a ProfilingPolicy.
                      type: string
                    generation:
                      description: The generation of the policy that the node is to run.
                      type: integer
                    state:
                      description: Starting, Failed, Profiling, NoTargets, Suspended, BudgetSuspended
                        or Expired; Unknown without an agent.
                      type: string
                    dropsByCPU:
                      description: Drops on each CPU that had any; the worst 64.
                      type: array
                      items:
                        type: object
                        properties:
                          mapFull:
                            description: maxStacks was reached, or the map was full.
                            type: integer
                          bufferFull:
                            description: A buffer for stacks or samples was full.
                            type: integer
                          missed:
                            description: The kernel withheld the tick, or left it unfinished.
                            type: integer
                          unwritten:
                            description: The node's disk refused their profile.
                            type: integer
                          cpu:
                            description: The CPU's number.
                            type: integer
                        required:
                        - cpu
                  required:
                  - name
                  - generation
                  - state
