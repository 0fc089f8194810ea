{{/*
The prefix of every name. It starts with a letter and has no dot, as a Service's name must, and
leaves room for the longest suffix within 63 characters. A hash keeps cut names apart.
*/}}
{{- define "fleetprof.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) -}}
  {{- $name = printf "fleetprof-%s" $name -}}
{{- else if not (contains "fleetprof" $name) -}}
  {{- $name = printf "%s-fleetprof" $name -}}
{{- end -}}
{{- $name = .Values.fullnameOverride | default $name -}}
{{- if gt (len $name) 46 -}}
  {{- $name = printf "%s-%s" (trunc 37 $name | trimSuffix "-") (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "fleetprof.operator" -}}{{ include "fleetprof.name" . }}-operator{{- end -}}
{{- define "fleetprof.agent" -}}{{ include "fleetprof.name" . }}-agent{{- end -}}
{{- define "fleetprof.ca" -}}{{ include "fleetprof.name" . }}-ca{{- end -}}
{{- define "fleetprof.host" -}}{{ include "fleetprof.operator" . }}.{{ .Release.Namespace }}.svc{{- end -}}
{{- define "fleetprof.audience" -}}fleetprof.dev/agent{{- end -}}

{{/* Takes (list $ COMPONENT). A workload's selector can't change, so neither may these. */}}
{{- define "fleetprof.selector" -}}
app.kubernetes.io/name: fleetprof
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end -}}

{{/* Takes (list $ COMPONENT MORE_LABELS). No label of the user's replaces one of the selector's. */}}
{{- define "fleetprof.podLabels" -}}
{{- $selector := include "fleetprof.selector" . | fromYaml -}}
{{- merge $selector (index . 2 | default dict) ((first .).Values.commonLabels | default dict) | toYaml -}}
{{- end -}}

{{/* Takes (list $ COMPONENT), and perhaps more labels. */}}
{{- define "fleetprof.labels" -}}
{{- $root := first . -}}
{{- $more := dict "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- $_ := set $more "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $chart := printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" -}}
{{- $_ = set $more "helm.sh/chart" (trunc 63 $chart | trimAll "-_.") -}}
{{- range slice . 2 }}{{ $more = merge $more (. | default dict) }}{{ end -}}
{{- include "fleetprof.podLabels" (list $root (index . 1) $more) -}}
{{- end -}}

{{/* Takes (list $ COMPONENT NAME), and perhaps more labels. For an object in the namespace. */}}
{{- define "fleetprof.metadata" -}}
name: {{ index . 2 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "fleetprof.labels" (concat (slice . 0 2) (slice . 3)) | nindent 2 }}
{{- end -}}
