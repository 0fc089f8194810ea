# A team profiles its own pods, with no rights outside its namespace:
#   kubectl apply -n shop -f examples/team.yaml
apiVersion: fleetprof.dev/v1alpha1
kind: PodProfilingPolicy
metadata:
  name: team
spec:
  target:
    pods:
      selector:
        matchLabels:
          app: checkout
  sampling:
    # Rounds down to one of the cluster's rates for tenants; the Capped condition says if it did.
    frequencyHz: 49
  duration: 1h
