# The cluster of `make kind-up`.
#
# The agent's mounts are all the chart's, and the nodes need no extraMounts for them:
# - /sys/fs/cgroup: kind gives each node a cgroup namespace, so this is the node's own subtree,
#   and an agent counts no other node's processes. Mounting the host's here would undo that.
# - /var/lib/fleetprof: on the node's own volume, so it goes with the cluster.
# BTF is in every container's /sys, and the agent uses no kernel headers, tracefs or bpffs.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: fleetprof
nodes:
- role: control-plane
- role: worker
- role: worker
