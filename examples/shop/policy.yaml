# The platform team's policy: one Deployment's pods, chosen by their labels.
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
