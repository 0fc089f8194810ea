{{- $name := include "fleetprof.operator" . -}}
{{ include "fleetprof.account" (list . "operator") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "fleetprof.labels" (list . "operator") | nindent 4 }}
rules:
- apiGroups: [""]
  resources: [nodes, namespaces]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
- apiGroups: [fleetprof.dev]
  resources: [profilingpolicies, podprofilingpolicies]
  verbs: [list, watch]
- apiGroups: [fleetprof.dev]
  resources: [profilingpolicies/status, podprofilingpolicies/status]
  verbs: [patch]
- apiGroups: [fleetprof.dev]
  resources: [profilingnodes]
  verbs: [get, list, create, patch, delete]
- apiGroups: [fleetprof.dev]
  resources: [profilingnodes/status]
  verbs: [update]
{{- if (.Values.fetch).enabled }}
# It creates only as a dry run, to see that the admission policy refuses a forged requester.
- apiGroups: [fleetprof.dev]
  resources: [profilerequests]
  verbs: [get, list, watch, create, delete]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "fleetprof.metadata" (list . "operator" $name) | nindent 2 }}
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ $name }}]
  verbs: [get, update]
- apiGroups: [""]
  resources: [configmaps{{ if not .Values.tls.secretName }}, secrets{{ end }}]
  resourceNames: [{{ include "fleetprof.ca" . }}]
  verbs: [get, update]
{{- if (.Values.fetch).enabled }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "fleetprof.name" . }}-nodes]
  verbs: [get, update]
{{- end }}
- apiGroups: [apps]
  resources: [daemonsets]
  resourceNames: [{{ include "fleetprof.agent" . }}]
  verbs: [get]
