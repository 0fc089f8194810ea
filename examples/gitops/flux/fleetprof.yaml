# Installs the chart from your copy of this repository.
apiVersion: v1
kind: Namespace
metadata:
  name: fleetprof
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata: {name: fleetprof, namespace: fleetprof}
spec:
  url: https://git.example.com/platform/fleetprof.git
  ref: {branch: main}
  interval: 5m
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: fleetprof, namespace: fleetprof}
spec:
  interval: 30m
  # Agents roll a tenth at a time.
  timeout: 20m
  chart:
    spec:
      chart: ./charts/fleetprof
      sourceRef: {kind: GitRepository, name: fleetprof}
  driftDetection: {mode: enabled}
  values:
    image: {repository: registry.example.com/fleetprof}
    excludedNamespaces: [vault]
    tenants: {aggregateToDefaultRoles: true}
---
# Until the release has made the CRDs this fails, and is tried again.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: profiling-policies, namespace: fleetprof}
spec:
  sourceRef: {kind: GitRepository, name: fleetprof}
  path: ./examples/gitops/policies/production
  interval: 10m
  retryInterval: 1m
  prune: true
  # Ready once every policy is in force. The timeout outlasts the grace for a missing agent.
  wait: true
  timeout: 5m
