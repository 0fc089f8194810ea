{{/*
What runs in the agent's place under `agent.purge`. The DaemonSet reaches exactly the nodes that
the agents did, and starts this only once a node's agent has stopped. Ready means emptied.
*/}}
{{- define "fleetprof.purge" -}}
initContainers:
- name: purge
  {{- include "fleetprof.image" . | nindent 2 }}
  command: [find, /var/lib/fleetprof, -xdev, -mindepth, "1", -delete]
  resources:
    {{- toYaml .Values.agent.resources | nindent 4 }}
  securityContext:
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
  volumeMounts:
  - {name: state, mountPath: /var/lib/fleetprof}
containers:
- name: purged
  {{- include "fleetprof.image" . | nindent 2 }}
  command: [sleep, infinity]
  resources:
    {{- toYaml .Values.agent.resources | nindent 4 }}
  securityContext:
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
{{- end -}}
