"""The container images of the local cluster, made without Docker or a registry."""
