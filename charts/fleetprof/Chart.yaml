apiVersion: v2
name: fleetprof
description: Fleet profiling for Kubernetes that measures what it costs and counts what it loses
type: application
version: 0.1.0
appVersion: 0.1.0
# Service-account tokens name their node from 1.30, and an agent's identity rests on that.
kubeVersion: ">=1.30.0-0"
keywords: [profiling, ebpf, observability]
