# One Deployment, on whichever nodes its pods are, through restarts and rollouts.
apiVersion: fleetprof.dev/v1alpha1
kind: ProfilingPolicy
metadata:
  name: pods
spec:
  target:
    pods:
      namespaces: [shop]
      # The Deployment's own spec.selector.
      selector:
        matchLabels:
          app: checkout
      # Leaves the sidecars out.
      containers: [server]
  sampling:
    frequencyHz: 97
