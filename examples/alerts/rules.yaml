# Prometheus alert rules for fleetprof; docs/reference/metrics.md describes the metrics.
# With the Prometheus operator, `groups` is the spec of a PrometheusRule.
#
# No rule assumes a job name. The operator's series are aggregated by policy, so that a new
# operator pod does not start an alert's clock again. An agent is known by its `instance`.
# A PodProfilingPolicy has the label policy_namespace, since `namespace` is the scraped pod's.
groups:
- name: fleetprof-policies
  rules:
  - alert: FleetprofOverBudget
    expr: |
      max by (policy, policy_namespace) (
        fleetprof_operator_policy_status_condition{type="OverBudget", status="True"}
      ) == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: >-
        {{ with $labels.policy_namespace }}{{ . }}/{{ end }}{{ $labels.policy }}
        is over its tax or slowdown budget. See fleetprof status.

  - alert: FleetprofSamplesDropped
    expr: |
      max by (policy, policy_namespace) (fleetprof_operator_policy_worst_drop_ratio)
      and on (policy, policy_namespace)
      fleetprof_operator_policy_status_condition{type="SamplesDropped", status="True"} == 1
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: >-
        {{ with $labels.policy_namespace }}{{ . }}/{{ end }}{{ $labels.policy }}
        drops up to {{ $value | humanizePercentage }} of its samples.

  - alert: FleetprofStalled
    expr: |
      max by (policy, policy_namespace) (
        fleetprof_operator_policy_status_condition{type="Stalled", status="True"}
      ) == 1
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: >-
        {{ with $labels.policy_namespace }}{{ . }}/{{ end }}{{ $labels.policy }}
        cannot come into force until someone acts.

  # 20 minutes outlast the first measurement at the longest interval, and the grace. A policy that
  # samples nowhere costs nothing, and FleetprofStalled covers one that should.
  - alert: FleetprofUnmeasured
    expr: |
      max by (policy, policy_namespace) (
        fleetprof_operator_policy_status_condition{type="OverBudget", status="Unknown"}
      ) == 1
      and on (policy, policy_namespace) fleetprof_operator_policy_profiling_nodes > 0
    for: 20m
    labels: {severity: warning}
    annotations:
      summary: >-
        {{ with $labels.policy_namespace }}{{ . }}/{{ end }}{{ $labels.policy }}
        is sampling, and its cost is unknown on some node.

  - alert: FleetprofThrottled
    expr: max by (policy, policy_namespace) (fleetprof_operator_policy_throttled_nodes) > 0
    for: 30m
    labels: {severity: info}
    annotations:
      summary: >-
        {{ with $labels.policy_namespace }}{{ . }}/{{ end }}{{ $labels.policy }}
        is held below its rate on {{ $value }} of its nodes.

  # A throttled policy is meant to sit near its budget.
  - alert: FleetprofNearBudget
    expr: |
      max by (policy, policy_namespace) (fleetprof_operator_policy_worst_cpu_tax_ratio)
      / max by (policy, policy_namespace) (fleetprof_operator_policy_budget_ratio{budget="cpu_tax"})
      > 0.8 <= 1
      unless on (policy, policy_namespace) fleetprof_operator_policy_throttled_nodes > 0
    for: 1h
    labels: {severity: info}
    annotations:
      summary: >-
        {{ with $labels.policy_namespace }}{{ . }}/{{ end }}{{ $labels.policy }}
        uses {{ $value | humanizePercentage }} of its tax budget.

  # Breaches that come and go never last long enough for the first two alerts.
  - alert: FleetprofRepeatedBreaches
    expr: |
      sum by (policy, policy_namespace) (
        changes(fleetprof_operator_policy_last_breach_timestamp_seconds[1h])
      ) >= 5
      unless on (policy, policy_namespace) max_over_time(
        ALERTS{alertname=~"FleetprofOverBudget|FleetprofSamplesDropped", alertstate="firing"}[1h]
      )
    for: 10m
    labels: {severity: info}
    annotations:
      summary: >-
        {{ with $labels.policy_namespace }}{{ . }}/{{ end }}{{ $labels.policy }}
        keeps breaching a budget briefly. See its last breach.

- name: fleetprof-operator
  rules:
  - alert: FleetprofOperatorAbsent
    expr: absent(fleetprof_operator_build_info)
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: No operator is scraped, so no policy's alert can fire. Agents still hold budgets.

  # A standby has build_info too, and no series for policies.
  - alert: FleetprofNoLeader
    expr: max(fleetprof_operator_leader) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: No operator holds the Lease, so status is old and no policy's alert can fire.

  - alert: FleetprofTlsFailing
    expr: max(fleetprof_operator_tls_failing) == 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: An operator cannot keep its CA or certificate current. See its log.

  - alert: FleetprofOperatorApiErrors
    expr: sum(rate(fleetprof_operator_api_errors_total[5m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The operator's API requests keep failing, so status may be old. See its log.

  - alert: FleetprofOperatorLacksKind
    expr: max by (kind) (fleetprof_operator_lacking) == 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "The operator cannot read any {{ $labels.kind }}. Its log says why."

  - alert: FleetprofPoliciesWithoutMetrics
    expr: max(fleetprof_operator_policies_without_metrics) > 0
    for: 15m
    labels: {severity: info}
    annotations:
      summary: "{{ $value }} policies are past the cap on series, so their alerts cannot fire."

- name: fleetprof-agents
  rules:
  - alert: FleetprofNodeOverCeiling
    expr: fleetprof_agent_node_cpu_tax_ratio > fleetprof_agent_node_cpu_tax_ceiling_ratio
    for: 10m
    labels: {severity: critical}
    annotations:
      summary: "Profiling takes {{ $value | humanizePercentage }} of {{ $labels.instance }}."

  # The operator can't raise FleetprofOverBudget for a node that it doesn't hear from.
  - alert: FleetprofOverBudgetUnreported
    expr: |
      fleetprof_agent_cpu_tax_ratio
      > ignoring (budget) fleetprof_agent_budget_ratio{budget="cpu_tax"}
      and on (instance) fleetprof_agent_connected == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: >-
        {{ with $labels.policy_namespace }}{{ . }}/{{ end }}{{ $labels.policy }}
        is over budget on {{ $labels.instance }}, which is cut off.

  - alert: FleetprofAgentsDisconnected
    expr: count(fleetprof_agent_connected == 0)
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} of the agents cannot reach the operator, and get no policy changes."

  - alert: FleetprofAgentProblem
    expr: count by (reason) (fleetprof_agent_problem == 1)
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} of the agents report {{ $labels.reason }}. See fleetprof status."

  - alert: FleetprofAgentNotMeasuring
    expr: |
      fleetprof_agent_measurement_age_seconds > 3 * fleetprof_agent_interval_seconds
      and ignoring (state) fleetprof_agent_policy_state{state="Profiling"}
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: >-
        {{ $labels.instance }} has stopped measuring
        {{ with $labels.policy_namespace }}{{ . }}/{{ end }}{{ $labels.policy }}.

  - alert: FleetprofExportBehind
    expr: max by (destination) (fleetprof_agent_export_behind_seconds) > 900
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: >-
        {{ $labels.destination }} lacks profiles that agents have held for over 15 minutes.
        The policies' ExportFailed condition says why.

  - alert: FleetprofExportGivenUp
    expr: sum by (destination) (increase(fleetprof_agent_export_given_up_profiles_total[15m])) > 0
    labels: {severity: warning}
    annotations:
      summary: >-
        Agents gave up profiles that were meant for {{ $labels.destination }}.
        The policies' ExportFailed condition says why.

  - alert: FleetprofProfilesUnwritten
    expr: increase(fleetprof_agent_unwritten_profiles_total[15m]) > 0
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.instance }} could not write some profiles. Check its disk and its log."
