"""The credentials and settings of a node's containerd, kubelet and kube-proxy."""

import json
import shutil
from pathlib import Path

from tools.images.programs import PAUSE_IMAGE
from tools.localcluster.node_init import OWN_FOLDER
from tools.localcluster.pki import Authority

GATEWAY = "10.200.0.1"
"""The control plane's address on the nodes' network. DNS is there too."""
POD_RANGE = "10.244.0.0/16"

_CONTAINERD = """\
version = 2
# It would make /opt/containerd on the machine.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
# Lowering an OOM score needs CAP_SYS_RESOURCE, which root does not have everywhere.
restrict_oom_score_adj = true
# An AppArmor profile would be loaded for the whole machine.
disable_apparmor = true
cni = {{bin_dir = "{cni_programs}", conf_dir = "{own}/cni"}}
"""


def write(
    folder: Path, address: str, pod_range: str, authority: Authority, cni_programs: Path
) -> dict[str, list[str]]:
    """Fill the node's folder, and return the arguments of each of its services."""
    name, server = folder.name, f"https://{GATEWAY}:6443"
    for service, subject in (
        ("kubelet", f"/O=system:nodes/CN=system:node:{name}"),
        ("kube-proxy", "/CN=system:kube-proxy"),
    ):
        user = authority.issue(f"{name}-{service}", subject)
        authority.write_kubeconfig(folder / f"{service}.kubeconfig", server, user)
    serving = authority.issue(name, f"/CN={name}", [f"IP:{address}", f"DNS:{name}"])
    shutil.copy(serving.certificate, folder / "kubelet.crt")
    shutil.copy(serving.key, folder / "kubelet.key")
    shutil.copy(authority.root.certificate, folder / "ca.crt")

    containerd = _CONTAINERD.format(pause=PAUSE_IMAGE, cni_programs=cni_programs, own=OWN_FOLDER)
    (folder / "containerd.toml").write_text(containerd)
    (folder / "cni" / "pods.conflist").write_text(json.dumps(_pod_network(pod_range), indent=2))
    (folder / "kubelet.json").write_text(json.dumps(_kubelet(), indent=2))
    return {
        "containerd": [f"--config={OWN_FOLDER}/containerd.toml"],
        "kubelet": [
            f"--config={OWN_FOLDER}/kubelet.json",
            f"--kubeconfig={OWN_FOLDER}/kubelet.kubeconfig",
            f"--node-ip={address}",
            "--node-labels=pool=web",
        ],
        "kube-proxy": [
            f"--kubeconfig={OWN_FOLDER}/kube-proxy.kubeconfig",
            f"--cluster-cidr={POD_RANGE}",
            # The size of the connection table is the whole machine's.
            "--conntrack-max-per-core=0",
            "--oom-score-adj=0",
        ],
    }


def _pod_network(pod_range: str) -> dict[str, object]:
    addresses = {"type": "host-local", "subnet": pod_range, "routes": [{"dst": "0.0.0.0/0"}]}
    return {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]}


def _kubelet() -> dict[str, object]:
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": f"{OWN_FOLDER}/ca.crt"}},
        "tlsCertFile": f"{OWN_FOLDER}/kubelet.crt",
        "tlsPrivateKeyFile": f"{OWN_FOLDER}/kubelet.key",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "staticPodPath": f"{OWN_FOLDER}/manifests",
        "fileCheckFrequency": "2s",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": "/kubelet",
        "clusterDNS": [GATEWAY],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        # A node is Ready at its first update after the runtime is.
        "nodeStatusUpdateFrequency": "2s",
        "nodeStatusReportFrequency": "5m",
        "oomScoreAdj": 0,
        "failSwapOn": False,
        # The disk is the machine's, and an image that was collected could not be pulled again.
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
    }
