"""Pods on a cluster with no kubelet. The benchmark makes their cgroups and processes."""

import json
from collections.abc import Sequence
from pathlib import Path

from tools.localcluster.cluster import Cluster


def create_pods(cluster: Cluster, node: str, apps: Sequence[str]) -> list[str]:
    """One for each entry, called APP-NUMBER and labelled app=APP. Returns their UIDs."""
    cluster.kubectl("create", "serviceaccount", "default", check=False)
    pods = [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": f"{app}-{number}", "labels": {"app": app}},
            "spec": {"nodeName": node, "containers": [{"name": "main", "image": app}]},
        }
        for number, app in enumerate(apps)
    ]
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})
    uids = 'jsonpath={.metadata.uid}{" "}'
    return cluster.kubectl("create", "-f", "-", "-o", uids, input=listed).stdout.split()


def account_that_lists_pods(cluster: Cluster) -> Path:
    """A folder like the one that the kubelet gives a pod."""
    account = cluster.folder / "pki"
    cluster.kubectl("create", "clusterrole", "pods", "--verb=list,watch", "--resource=pods")
    granted = ("--clusterrole=pods", "--serviceaccount=default:default")
    cluster.kubectl("create", "clusterrolebinding", "pods", *granted)
    (account / "token").write_text(cluster.kubectl("create", "token", "default").stdout)
    return account
