{{- with include "fleetprof.exportConfig" . }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fleetprof.metadata" (list $ "agent" (printf "%s-export" (include "fleetprof.name" $))) | nindent 2 }}
data:
  export.json: |
    {{- . | nindent 4 }}
{{- end }}
{{- with .Values.networkPolicy.agentEgress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "fleetprof.metadata" (list $ "agent" (printf "%s-egress" (include "fleetprof.agent" $))) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "fleetprof.selector" (list $ "agent") | nindent 6 }}
  policyTypes: [Egress]
  egress:
  - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
  - ports: [{port: 7443, protocol: TCP}]
    to:
    - podSelector:
        matchLabels:
          {{- include "fleetprof.selector" (list $ "operator") | nindent 10 }}
  {{- with .apiServer }}
  - {{ toJson . }}
  {{- end }}
  {{- range ($.Values.export | default dict).destinations }}
  {{- $port := dict "port" (include "fleetprof.portOf" .endpoint | atoi) "protocol" "TCP" }}
  - {{ merge (dict) (.egress | default dict) (dict "ports" (list $port)) | toJson }}
  {{- end }}
  {{- range $.Values.agent.debuginfod }}
  - ports: [{port: {{ include "fleetprof.portOf" . }}, protocol: TCP}]
  {{- end }}
  {{- range .extra }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
