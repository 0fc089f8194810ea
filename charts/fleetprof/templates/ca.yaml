{{- /*
The operator fills these in. They are made here so that its role can name them: a right to create
can't be limited to one name. With no `data`, an upgrade or a GitOps sync leaves the content alone.
*/ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fleetprof.metadata" (list . "operator" (include "fleetprof.ca" .)) | nindent 2 }}
{{- if not .Values.tls.secretName }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "fleetprof.metadata" (list . "operator" (include "fleetprof.ca" .)) | nindent 2 }}
type: Opaque
{{- end }}
