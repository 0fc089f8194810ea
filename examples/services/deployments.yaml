# Nothing here is for the profiler: no flag, agent, sidecar or writable /tmp.
apiVersion: v1
kind: Namespace
metadata:
  name: services
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
  namespace: services
spec:
  selector:
    matchLabels: {app: orders}
  template:
    metadata:
      labels: {app: orders}
    spec:
      securityContext: {runAsUser: 1000, runAsNonRoot: true}
      containers:
        - name: server
          image: eclipse-temurin:21-jdk
          command: [java, /app/Orders.java]
          resources:
            requests: {cpu: 100m}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: sources, mountPath: /app}
      volumes:
        - name: sources
          configMap: {name: sources}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: catalog
  namespace: services
spec:
  selector:
    matchLabels: {app: catalog}
  template:
    metadata:
      labels: {app: catalog}
    spec:
      securityContext: {runAsUser: 1000, runAsNonRoot: true}
      containers:
        - name: server
          image: node:22-slim
          command: [node, /app/catalog.js]
          resources:
            requests: {cpu: 100m}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: sources, mountPath: /app}
      volumes:
        - name: sources
          configMap: {name: sources}
