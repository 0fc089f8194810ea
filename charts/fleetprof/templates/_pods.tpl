{{/* What the operator's pod and the agent's have in common. */}}

{{- define "fleetprof.image" -}}
{{- with .Values.image -}}
{{- if .digest -}}
image: {{ printf "%s@%s" .repository .digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" .repository (.tag | default $.Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ .pullPolicy }}
{{- end -}}
{{- end -}}

{{- define "fleetprof.everyAddress" -}}{{ ternary "[::]" "0.0.0.0" .Values.ipv6 }}{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "fleetprof.podMetadata" -}}
{{- $values := get (first .).Values (last .) -}}
labels:
  {{- include "fleetprof.podLabels" (append . $values.podLabels) | nindent 2 }}
{{- $annotations := merge (dict) ($values.podAnnotations | default dict) }}
{{- /* An agent reads that file once, so a change must replace the pod. */}}
{{- with and (eq (last .) "agent") (include "fleetprof.exportConfig" (first .)) }}
{{- $_ := set $annotations "fleetprof.dev/export-config" (sha256sum .) }}
{{- end }}
{{- with $annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "fleetprof.placement" -}}
{{- $values := get (first .).Values (last .) -}}
enableServiceLinks: false
{{- range $key := list "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
{{- with get $values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* The timeouts are long because a node that is worth profiling is often a busy one. */}}
{{- define "fleetprof.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 30
  timeoutSeconds: 10
{{- end -}}
