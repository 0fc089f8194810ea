# A team's own policy. It reaches only pods of its namespace, within the caps that the chart sets.
apiVersion: fleetprof.dev/v1alpha1
kind: PodProfilingPolicy
metadata:
  name: search
  namespace: shop
spec:
  target:
    pods:
      selector:
        matchLabels: {app: search}
  sampling:
    frequencyHz: 97
