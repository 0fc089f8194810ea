{{- $name := include "fleetprof.name" . }}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "fleetprof.metadata" (list . "monitoring" $name .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- omit (include "fleetprof.selector" (list . "agent") | fromYaml) "app.kubernetes.io/component" | toYaml | nindent 6 }}
  podMetricsEndpoints:
  - port: metrics
    interval: {{ .Values.podMonitor.interval }}
    relabelings:
    # The alerts name an agent by its instance, and a node's name says more than a pod's address.
    - action: replace
      sourceLabels: [__meta_kubernetes_pod_container_name, __meta_kubernetes_pod_node_name]
      regex: agent;(.+)
      targetLabel: instance
{{- end }}
{{- if .Values.prometheusRule.enabled }}
{{- $disabled := .Values.prometheusRule.disabledAlerts }}
{{- $unknown := $disabled }}
{{- $groups := list }}
{{- range (.Files.Get "files/rules.yaml" | fromYaml).groups }}
  {{- $rules := list }}
  {{- range .rules }}
    {{- $unknown = without $unknown .alert }}
    {{- if not (has .alert $disabled) }}{{ $rules = append $rules . }}{{ end }}
  {{- end }}
  {{- if $rules }}{{ $groups = append $groups (set . "rules" $rules) }}{{ end }}
{{- end }}
{{- with $unknown }}
{{- fail (printf "prometheusRule.disabledAlerts: no alert is named %s" (join ", " .)) }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "fleetprof.metadata" (list . "monitoring" $name .Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fleetprof.metadata" (list . "monitoring" (printf "%s-dashboard" $name) .Values.dashboard.labels) | nindent 2 }}
  {{- with .Values.dashboard.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  fleetprof.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
