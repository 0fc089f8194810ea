# Every pod, slowly, in every environment.
apiVersion: fleetprof.dev/v1alpha1
kind: ProfilingPolicy
metadata:
  name: all-pods
spec:
  target:
    pods: {all: true}
  sampling:
    frequencyHz: 19
  budget:
    maxCPUTax: 1%
    action: Flag
  priority: -100
