# Every pod of the namespace, whatever its language.
apiVersion: fleetprof.dev/v1alpha1
kind: ProfilingPolicy
metadata:
  name: services
spec:
  target:
    pods:
      namespaces: [services]
  sampling:
    frequencyHz: 97
