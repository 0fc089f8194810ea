"""A real Kubernetes cluster on this machine, in namespaces of its own."""
