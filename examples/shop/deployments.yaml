# Something to profile on the cluster of `make cluster-up`, whose nodes have these images:
#   sudo .cluster/kubectl apply -f examples/shop/
#   sudo .cluster/kubectl wait --for=condition=Ready pp/checkout
#   sudo .cluster/run fleetprof fetch checkout
apiVersion: v1
kind: Namespace
metadata:
  name: shop
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: checkout
  namespace: shop
spec:
  replicas: 2
  selector:
    matchLabels: {app: checkout}
  template:
    metadata:
      labels: {app: checkout}
    spec:
      containers:
        - name: server
          # localhost/app:2 is the next release, for a rolling update.
          image: localhost/app:1
          # Each pod keeps half a CPU busy.
          args: [checkout, "50"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: search
  namespace: shop
spec:
  selector:
    matchLabels: {app: search}
  template:
    metadata:
      labels: {app: search}
    spec:
      containers:
        - name: server
          image: localhost/app:1
          args: [search, "10"]
