{{- /* Helm never upgrades what is in a chart's crds/ folder, so these are templates. */}}
{{- if .Values.crds.enabled }}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $labels := include "fleetprof.labels" (list $ "api") | fromYaml }}
{{- /* Deleting a CRD deletes every policy. */}}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false" }}
{{- $_ := merge $crd.metadata (dict "labels" $labels "annotations" $keep) }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
