{{/* Takes (list $ COMPONENT). A ServiceAccount, bound to the ClusterRole and Role of its name. */}}
{{- define "fleetprof.account" -}}
{{- $root := first . -}}
{{- $name := include (printf "fleetprof.%s" (last .)) $root -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fleetprof.metadata" (append . $name) | nindent 2 }}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $root.Release.Namespace | quote }}
  {{- end }}
  labels:
    {{- include "fleetprof.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
- {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}
{{- end -}}
