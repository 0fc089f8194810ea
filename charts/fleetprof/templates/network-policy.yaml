{{- if .Values.networkPolicy.enabled }}
{{- range $component := list "operator" "agent" }}
{{- $name := include (printf "fleetprof.%s" $component) $ }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "fleetprof.metadata" (list $ $component $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "fleetprof.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  {{- if or (eq $component "operator") $.Values.networkPolicy.metricsFrom }}
  ingress:
  {{- end }}
  {{- if eq $component "operator" }}
  - ports: [{port: agents, protocol: TCP}]
    from:
    - podSelector:
        matchLabels:
          {{- include "fleetprof.selector" (list $ "agent") | nindent 10 }}
  {{- if ($.Values.fetch).enabled }}
  {{- /* No selector names the API server, so the port is open until its addresses are given. */}}
  - ports: [{port: fetch, protocol: TCP}]
    {{- with $.Values.networkPolicy.fetchFrom }}
    from:
    - podSelector:
        matchLabels:
          {{- include "fleetprof.selector" (list $ "operator") | nindent 10 }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- end }}
  {{- end }}
  {{- /* A rule with an empty `from` would admit everyone. */}}
  {{- with $.Values.networkPolicy.metricsFrom }}
  - ports: [{port: metrics, protocol: TCP}]
    from:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
