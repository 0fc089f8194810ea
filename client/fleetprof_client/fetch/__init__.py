"""Gets a profile from the cluster: asks the operator, and merges what the nodes answer."""
