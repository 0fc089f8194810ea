"""What `fleetprof status` shows: read from the cluster, judged, and then written out."""
