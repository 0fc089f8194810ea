# Where a slow service's time goes: on a CPU, and off it (locks, disks, the network, CPU limits).
apiVersion: fleetprof.dev/v1alpha1
kind: ProfilingPolicy
metadata:
  name: slow-requests
spec:
  target:
    pods:
      namespaces: [shop]
      selector:
        matchLabels: {app: checkout}
  profiles: [OnCPU, OffCPU]
  sampling:
    frequencyHz: 97
  offCPU:
    minBlock: 500us
  budget:
    # The cost follows how often the pods block, which nobody knows beforehand. Past the budget,
    # a node records one block in N, and weighs each N-fold.
    action: Throttle
  duration: 15m
