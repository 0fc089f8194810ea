"""This node's pods: what the API server says of them, and where their cgroups are."""
