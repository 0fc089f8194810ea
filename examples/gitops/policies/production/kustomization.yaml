# In production every policy has a tight budget, and a node that goes over lowers its own rate.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../base
patches:
- target: {group: fleetprof.dev, kind: ProfilingPolicy}
  patch: |
    apiVersion: fleetprof.dev/v1alpha1
    kind: ProfilingPolicy
    metadata: {name: each}
    spec:
      target:
        exclude: {namespaces: [vault]}
      budget: {maxCPUTax: 0.5%, maxTargetSlowdown: 2%, action: Throttle}
