{{- /* Roles for people. The chart binds none of them. */}}
{{- $name := include "fleetprof.name" . }}
{{- $toView := dict }}
{{- $toEdit := dict }}
{{- if .Values.tenants.aggregateToDefaultRoles }}
{{- /* Kubernetes itself folds view into edit, and edit into admin. */}}
{{- $toView = dict "rbac.authorization.k8s.io/aggregate-to-view" "true" }}
{{- $toEdit = dict "rbac.authorization.k8s.io/aggregate-to-edit" "true" }}
{{- end -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-tenant-view
  labels:
    {{- include "fleetprof.labels" (list . "api" $toView) | nindent 4 }}
rules:
- apiGroups: [fleetprof.dev]
  resources: [podprofilingpolicies]
  verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-tenant-edit
  labels:
    {{- include "fleetprof.labels" (list . "api" $toEdit) | nindent 4 }}
rules:
- apiGroups: [fleetprof.dev]
  resources: [podprofilingpolicies]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-view
  labels:
    {{- include "fleetprof.labels" (list . "api") | nindent 4 }}
rules:
- apiGroups: [fleetprof.dev]
  resources: [profilingpolicies, podprofilingpolicies, profilingnodes]
  verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-admin
  labels:
    {{- include "fleetprof.labels" (list . "api") | nindent 4 }}
rules:
- apiGroups: [fleetprof.dev]
  resources: [profilingpolicies, podprofilingpolicies]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
- apiGroups: [fleetprof.dev]
  resources: [profilingnodes]
  verbs: [get, list, watch]
