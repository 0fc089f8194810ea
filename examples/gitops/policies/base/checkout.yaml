# One service, in more detail.
apiVersion: fleetprof.dev/v1alpha1
kind: ProfilingPolicy
metadata:
  name: checkout
spec:
  target:
    pods:
      namespaces: [shop]
      selector:
        matchLabels: {app: checkout}
  sampling:
    frequencyHz: 97
  budget:
    maxCPUTax: 1%
    action: Flag
