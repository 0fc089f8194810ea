# Replaces the prefix of every object's name, which otherwise comes from the release's.
fullnameOverride: ""
# Labels for every object and pod.
commonLabels: {}

# The one image that the operator and the agent both run.
image:
  # With its registry, unless the image is loaded on the nodes.
  repository: fleetprof
  # Empty for the chart's appVersion.
  tag: ""
  # A sha256:... digest. It wins over the tag.
  digest: ""
  # What it was built for, as in the label kubernetes.io/arch. Other nodes get no pod, and no
  # policy matches them. A nodeSelector or an affinity that names that label wins. Empty for all.
  architectures: [amd64]
  # Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
  # Secrets for the registry, as in [{name: pull-token}].
  pullSecrets: []

# Namespaces whose pods are never sampled. No policy can override this.
excludedNamespaces: []

# debug, info, warning or error.
logLevel: info
# json or text.
logFormat: json

# The CustomResourceDefinitions. An upgrade changes them, and an uninstall leaves them.
crds:
  # False where they are applied some other way.
  enabled: true

# The channel between agents and the operator.
tls:
  # A Secret in the release's namespace with tls.crt, tls.key and ca.crt. The certificate must be
  # for NAME-operator.NAMESPACE.svc. Empty: the operator makes and rotates a CA of its own.
  secretName: ""

# What a PodProfilingPolicy may ask for. One that asks for more runs at the cap, and says so.
tenants:
  # Let whoever has view, edit or admin in a namespace read or write its PodProfilingPolicies.
  aggregateToDefaultRoles: false
  # A tenant's rate rounds down to one of these, in Hz. Each is a timer that taxes the whole node.
  rates: [19, 49, 97]
  # The cap on sampling.stackDepth.
  maxDepth: 512
  # The cap on budget.maxCPUTax.
  maxCPUTax: 1%
  # The cap on budget.maxTargetSlowdown.
  maxTargetSlowdown: 5%
  # How many policies of one namespace run.
  maxPolicies: 5
  # The shortest collection.interval.
  minInterval: 5s
  # The cap on collection.maxStacks.
  maxStacks: 16384
  # The kinds of profile that a tenant may take. OffCPU adds to every context switch on the node.
  profiles: [OnCPU]

# Reading profiles from the cluster, with `fleetprof fetch`. docs/security.md says who may.
fetch:
  # False leaves out the operator's port 8443, the admission policy and the roles.
  enabled: true
  # view, edit or admin: whoever has that role in a namespace may read its profiles. Empty: only
  # those who are bound to NAME-profile-reader.
  aggregateTo: ""
  # Who may find the operator and call it through the API server. That alone reads no profile.
  # Null: whoever RBAC lets read profiles, which the operator follows. With a list of groups, only
  # those may, and the operator gets no right on roles or bindings.
  clientGroups: null

# The Deployment that assigns policies and writes status.
operator:
  # One leads, and the others stand by.
  replicas: 2
  # Enough for about 100 nodes. docs/install.md has sizes for more.
  resources:
    requests: {cpu: 150m, memory: 192Mi}
    limits: {memory: 1Gi}
  # Let a drain evict only one replica at a time. A single replica gets no budget.
  podDisruptionBudget: true
  # The pod's security context. Set the IDs to null where the platform assigns them.
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  # Empty to spread the replicas over nodes and zones where the scheduler can.
  topologySpreadConstraints: []
  # The nodes that it may run on.
  nodeSelector: {kubernetes.io/os: linux}
  # The pod's affinity.
  affinity: {}
  # The pod's tolerations.
  tolerations: []
  # The pod's PriorityClass.
  priorityClassName: ""
  # More labels for the pod.
  podLabels: {}
  # Annotations for the pod.
  podAnnotations: {}
  # More flags for `fleetprof operator`, as in [--grace=5m]. They win over the chart's.
  extraArgs: []
  # More environment variables, as in a container's `env`.
  extraEnv: []

# The DaemonSet that samples.
agent:
  # Run privileged, for a runtime that refuses the capabilities and profiles below.
  privileged: false
  # All others are dropped. docs/security.md says what fails without each.
  capabilities:
  - BPF                 # Load programs and make maps.
  - PERFMON             # Open a timer on each CPU, and read stacks from a program.
  - SYS_PTRACE          # Read the mappings of other users' processes, and their sleeping stacks.
  - CHECKPOINT_RESTORE  # Follow /proc/PID/map_files to the very file that is mapped.
  - DAC_READ_SEARCH     # List that folder, and read a binary that only its owner may.
  - SYSLOG              # See the addresses in /proc/kallsyms.
  - SETUID              # Parse binaries as the user nobody,
  - SETGID              # and in its group.
  - KILL                # Stop a parser that hangs, which by then is another user's.
  - IPC_LOCK            # Lock Stream buffers and copies of stacks, whatever RLIMIT_MEMLOCK is.
  - SYS_ADMIN           # Debian's and Ubuntu's kernels, and CRI-O. Dropped where it isn't needed.
  # Added to those.
  extraCapabilities: []
  # containerd's and CRI-O's default profiles allow bpf and perf_event_open with SYS_ADMIN.
  seccompProfile: {type: RuntimeDefault}
  # A runtime's default profile hides the mappings of every process outside that profile.
  appArmorProfile: {type: Unconfined}
  # SELinux's container_t may neither load BPF nor read other containers.
  seLinuxOptions: {type: spc_t}
  # Nothing outside this cgroup of the node is sampled, whatever a policy says.
  cgroupRoot: /
  # The folder on each node for the assignment, profiles and caches. Its name must contain
  # "fleetprof", since `purge` empties it.
  stateDir: /var/lib/fleetprof
  # Stop the agents and empty `stateDir` on every node: the step before an uninstall.
  purge: false
  # The share of a node's CPU that all policies together may cost.
  maxNodeTax: 5%
  # The ceiling on BPF maps. They count towards the memory limit.
  maxMapMemory: 64Mi
  # The ceiling on profiles in `stateDir`. auto follows the node's cores and disk, to hold a day.
  maxProfileDisk: auto
  # The ceiling on cached symbols and tables in `stateDir`.
  maxCacheDisk: 512Mi
  # URLs of debuginfod servers, which are asked for the symbols of stripped binaries.
  debuginfod: []
  # The limit allows for `maxMapMemory`, and 512 MB to parse a very large binary. A CPU limit would
  # stall the reader and drop samples.
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  # How many agents are replaced at a time. There is no surge: two can't share `stateDir`.
  maxUnavailable: 10%
  # The nodes that get an agent. Policies match only these.
  nodeSelector: {kubernetes.io/os: linux}
  # Empty to keep off virtual nodes, which have no kernel of their own.
  affinity: {}
  # Every taint, so that every node is profiled.
  tolerations: [{operator: Exists}]
  # The pod's PriorityClass. Empty for the chart's own, which is high and evicts nobody.
  priorityClassName: ""
  # More labels for the pod.
  podLabels: {}
  # Annotations for the pod.
  podAnnotations: {}
  # More flags for `fleetprof agent`. They win over the chart's.
  extraArgs: []
  # More environment variables, as in a container's `env`.
  extraEnv: []

# Where each agent sends its profiles. docs/export.md has the details.
export:
  # Up to eight, as in [{name: otel, protocol: otlp-grpc, endpoint: "https://otel.example:4317"}].
  # docs/reference/values.md lists a destination's keys.
  destinations: []
  # This cluster's name, which every profile carries.
  cluster: ""
  # The first of these labels that a pod has names its service. With none, its workload does.
  serviceNameLabels: [app.kubernetes.io/name]
  # Up to ten labels of a pod that its profiles carry.
  podLabels: []
  # Export the profiles of PodProfilingPolicies too.
  tenants: false
  # How long a stopping agent goes on sending, up to 99s. The pod's grace period is 20s more.
  flushTimeout: 10s

# Limits on the pods' connections.
networkPolicy:
  # Only agents then reach the operator's port 7443.
  enabled: false
  # The peers that may scrape metrics, as in a NetworkPolicy's `from`. Empty for nobody.
  metricsFrom: [{namespaceSelector: {}}]
  # What agents may connect to. It does not depend on `enabled` above.
  agentEgress:
    # They then reach only DNS, the operator, the API server, and the ports of export.destinations
    # and agent.debuginfod.
    enabled: false
    # The egress rule for the API server. Add `to` to narrow it.
    apiServer: {ports: [{port: 443, protocol: TCP}, {port: 6443, protocol: TCP}]}
    # More egress rules.
    extra: []
  # Where the API server's proxy calls port 8443 from, as in [{ipBlock: {cidr: 10.0.0.0/28}}].
  # Empty for anywhere.
  fetchFrom: []

# Scraping by the Prometheus operator.
podMonitor:
  # It needs that operator's CRDs.
  enabled: false
  # The labels that your Prometheus selects PodMonitors by.
  labels: {}
  # How often to scrape.
  interval: 30s

# The alerts of docs/reference/metrics.md.
prometheusRule:
  # It needs the Prometheus operator's CRDs.
  enabled: false
  # The labels that your Prometheus selects rules by.
  labels: {}
  # Names of alerts to leave out.
  disabledAlerts: []

# A Grafana dashboard, in a ConfigMap for Grafana's sidecar.
dashboard:
  # It shows nothing unless Prometheus scrapes both daemons.
  enabled: false
  # The labels that the sidecar looks for.
  labels: {grafana_dashboard: "1"}
  # Annotations, such as the sidecar's folder.
  annotations: {}
