# A Java and a Node.js service, for a cluster that can pull their images:
#   kubectl apply -k examples/services
#   kubectl wait --for=condition=Ready pp/services
#   fleetprof fetch services -o flame.html
# Search the flame graph for Orders.isTaxed and findProduct. Without a cluster:
#   sudo fleetprof record --hz 97 --duration 20s -- java examples/services/Orders.java
#   fleetprof report profile.oncpu.pb.gz -o flame.html
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployments.yaml, policy.yaml]
configMapGenerator:
  - name: sources
    namespace: services
    files: [Orders.java, catalog.js]
