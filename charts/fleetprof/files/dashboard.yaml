# A Grafana dashboard. The chart turns it into JSON.
uid: fleetprof
title: fleetprof
description: What profiling costs, and what it loses.
tags: [fleetprof]
schemaVersion: 39
time: {from: now-3h, to: now}
refresh: 1m
graphTooltip: 1
templating:
  list:
  - {name: datasource, label: Data source, type: datasource, query: prometheus}
  - name: policy
    label: Policy
    type: query
    datasource: &source {type: prometheus, uid: "${datasource}"}
    query: label_values(fleetprof_operator_policy_matched_nodes, policy)
    refresh: 2
    multi: true
    includeAll: true
    allValue: .*
    current: {text: All, value: $__all}
panels:
- id: 1
  title: Policies
  type: stat
  datasource: *source
  gridPos: {x: 0, "y": 0, w: 4, h: 4}
  fieldConfig: &plain
    defaults: {color: {mode: fixed, fixedColor: text}}
  targets:
  - refId: A
    expr: max(fleetprof_operator_policies)
    instant: true
- id: 2
  title: Agents connected
  type: stat
  datasource: *source
  gridPos: {x: 4, "y": 0, w: 4, h: 4}
  fieldConfig: *plain
  targets:
  - refId: A
    expr: sum(fleetprof_agent_connected)
    instant: true
- id: 3
  title: Agents cut off
  type: stat
  datasource: *source
  gridPos: {x: 8, "y": 0, w: 4, h: 4}
  fieldConfig: &red_from_one
    defaults:
      thresholds: {mode: absolute, steps: [{color: green, value: null}, {color: red, value: 1}]}
  targets:
  - refId: A
    expr: count(fleetprof_agent_connected) - sum(fleetprof_agent_connected)
    instant: true
- id: 4
  title: Stalled
  type: stat
  datasource: *source
  gridPos: {x: 12, "y": 0, w: 4, h: 4}
  fieldConfig: *red_from_one
  targets:
  - refId: A
    expr: max(fleetprof_operator_policy_conditions{type="Stalled", status="True"})
    instant: true
- id: 5
  title: Over budget
  type: stat
  datasource: *source
  gridPos: {x: 16, "y": 0, w: 4, h: 4}
  fieldConfig: *red_from_one
  targets:
  - refId: A
    expr: max(fleetprof_operator_policy_conditions{type="OverBudget", status="True"})
    instant: true
- id: 6
  title: Dropping samples
  type: stat
  datasource: *source
  gridPos: {x: 20, "y": 0, w: 4, h: 4}
  fieldConfig: *red_from_one
  targets:
  - refId: A
    expr: max(fleetprof_operator_policy_conditions{type="SamplesDropped", status="True"})
    instant: true
- id: 7
  title: CPU tax on the worst node
  type: timeseries
  datasource: *source
  gridPos: {x: 0, "y": 4, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: percentunit, min: 0}
    overrides: &dashed_limit
    - matcher: {id: byFrameRefID, options: B}
      properties: [{id: custom.lineStyle, value: {fill: dash, dash: [10, 10]}}]
  targets:
  - refId: A
    expr: max by (policy_namespace, policy) (fleetprof_operator_policy_worst_cpu_tax_ratio{policy=~"$policy"})
    legendFormat: "{{policy_namespace}} {{policy}}"
  - refId: B
    expr: max by (policy_namespace, policy) (fleetprof_operator_policy_budget_ratio{budget="cpu_tax", policy=~"$policy"})
    legendFormat: "{{policy_namespace}} {{policy}} budget"
- id: 8
  title: Target slowdown on the worst node
  type: timeseries
  datasource: *source
  gridPos: {x: 8, "y": 4, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: percentunit, min: 0}
    overrides: *dashed_limit
  targets:
  - refId: A
    expr: max by (policy_namespace, policy) (fleetprof_operator_policy_worst_target_slowdown_ratio{policy=~"$policy"})
    legendFormat: "{{policy_namespace}} {{policy}}"
  - refId: B
    expr: max by (policy_namespace, policy) (fleetprof_operator_policy_budget_ratio{budget="target_slowdown", policy=~"$policy"})
    legendFormat: "{{policy_namespace}} {{policy}} budget"
- id: 9
  title: Drop rate on the worst node
  type: timeseries
  datasource: *source
  gridPos: {x: 16, "y": 4, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: percentunit, min: 0}
    overrides: *dashed_limit
  targets:
  - refId: A
    expr: max by (policy_namespace, policy) (fleetprof_operator_policy_worst_drop_ratio{policy=~"$policy"})
    legendFormat: "{{policy_namespace}} {{policy}}"
  - refId: B
    expr: max by (policy_namespace, policy) (fleetprof_operator_policy_budget_ratio{budget="drop_rate", policy=~"$policy"})
    legendFormat: "{{policy_namespace}} {{policy}} budget"
- id: 10
  title: Rate in force on the slowest node
  type: timeseries
  datasource: *source
  gridPos: {x: 0, "y": 12, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: hertz, min: 0}
  targets:
  - refId: A
    expr: min by (policy_namespace, policy) (fleetprof_agent_frequency_hertz{policy=~"$policy"})
    legendFormat: "{{policy_namespace}} {{policy}}"
- id: 11
  title: Ticks by outcome
  type: timeseries
  datasource: *source
  gridPos: {x: 8, "y": 12, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: cps, min: 0}
  targets:
  - refId: A
    expr: sum by (outcome) (rate(fleetprof_agent_ticks_total{policy=~"$policy"}[$__rate_interval]))
    legendFormat: "{{outcome}}"
- id: 12
  title: CPUs charged to policies, by part
  type: timeseries
  datasource: *source
  gridPos: {x: 16, "y": 12, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: short, min: 0}
  targets:
  - refId: A
    expr: sum by (part) (rate(fleetprof_agent_cost_seconds_total{policy=~"$policy"}[$__rate_interval]))
    legendFormat: "{{part}}"
- id: 13
  title: Whole tax of the ten costliest nodes
  type: timeseries
  datasource: *source
  gridPos: {x: 0, "y": 20, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: percentunit, min: 0}
    overrides: *dashed_limit
  targets:
  - refId: A
    expr: topk(10, fleetprof_agent_node_cpu_tax_ratio)
    legendFormat: "{{instance}}"
  - refId: B
    expr: min(fleetprof_agent_node_cpu_tax_ceiling_ratio)
    legendFormat: "ceiling"
- id: 14
  title: BPF map memory on the ten fullest nodes
  type: timeseries
  datasource: *source
  gridPos: {x: 8, "y": 20, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: bytes, min: 0}
  targets:
  - refId: A
    expr: topk(10, fleetprof_agent_map_bytes)
    legendFormat: "{{instance}}"
- id: 15
  title: Agents with a problem
  type: timeseries
  datasource: *source
  gridPos: {x: 16, "y": 20, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: short, min: 0}
  targets:
  - refId: A
    expr: sum by (reason) (fleetprof_agent_problem)
    legendFormat: "{{reason}}"
- id: 16
  title: Throttled nodes
  type: timeseries
  datasource: *source
  gridPos: {x: 0, "y": 28, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: short, min: 0}
  targets:
  - refId: A
    expr: max by (policy_namespace, policy) (fleetprof_operator_policy_throttled_nodes{policy=~"$policy"})
    legendFormat: "{{policy_namespace}} {{policy}}"
- id: 17
  title: Status writes
  type: timeseries
  datasource: *source
  gridPos: {x: 8, "y": 28, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: ops, min: 0}
  targets:
  - refId: A
    expr: sum by (cause) (rate(fleetprof_operator_status_writes_total[$__rate_interval]))
    legendFormat: "{{cause}}"
- id: 18
  title: Cost of one tick on the ten slowest nodes
  type: timeseries
  datasource: *source
  gridPos: {x: 16, "y": 28, w: 8, h: 8}
  fieldConfig:
    defaults: {unit: s, min: 0}
  targets:
  - refId: A
    expr: topk(10, fleetprof_agent_tick_cost_seconds)
    legendFormat: "{{instance}}"
