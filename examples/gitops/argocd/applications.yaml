# Installs the chart from your copy of this repository, and the policies beside it.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: fleetprof, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/fleetprof.git
    targetRevision: main
    path: charts/fleetprof
    helm:
      valuesObject:
        image: {repository: registry.example.com/fleetprof}
        excludedNamespaces: [vault]
        tenants: {aggregateToDefaultRoles: true}
  destination: {name: in-cluster, namespace: fleetprof}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
    managedNamespaceMetadata:
      labels:
        pod-security.kubernetes.io/enforce: privileged
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: profiling-policies, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/fleetprof.git
    targetRevision: main
    path: examples/gitops/policies/production
  destination: {name: in-cluster}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [ServerSideApply=true, SkipDryRunOnMissingResource=true]
    # Until the other Application has made the CRDs, a sync fails.
    retry:
      limit: 10
      backoff: {duration: 10s, factor: 2, maxDuration: 3m}
