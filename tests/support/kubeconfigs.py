"""Kubeconfigs for users of a local cluster who have only the roles that a test gives them."""

import json

from tools import host
from tools.localcluster.cluster import API_SERVER_URL


def _write(cluster, path, user, namespace):
    server = {"server": API_SERVER_URL, "certificate-authority": f"{cluster.folder}/pki/ca.crt"}
    context = {"cluster": "local", "user": "user", "namespace": namespace}
    config = {
        "clusters": [{"name": "local", "cluster": server}],
        "users": [{"name": "user", "user": user}],
        "contexts": [{"name": "local", "context": context}],
        "current-context": "local",
    }
    path.write_text(json.dumps(config))
    return path


def with_certificate(cluster, folder, name):
    pki, key, certificate = cluster.folder / "pki", folder / f"{name}.key", folder / f"{name}.crt"
    argv = ["openssl", "req", "-x509", "-config", "/dev/null", "-newkey", "ed25519", "-nodes"]
    argv += ["-subj", f"/CN={name}", "-CA", pki / "ca.crt", "-CAkey", pki / "ca.key"]
    host.run([*argv, "-keyout", key, "-out", certificate])
    user = {"client-certificate": str(certificate), "client-key": str(key)}
    return _write(cluster, folder / name, user, "default")


def with_token(cluster, folder, name, namespace):
    """Of a new ServiceAccount, from a credential plugin, with its namespace as the context's."""
    cluster.kubectl("create", "serviceaccount", name, "-n", namespace)
    token = cluster.kubectl("create", "token", name, "-n", namespace).stdout.strip()
    version = "client.authentication.k8s.io/v1"
    credential = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
    plugin = {"apiVersion": version, "command": "/bin/echo", "args": [json.dumps(credential)]}
    return _write(
        cluster, folder / name, {"exec": plugin | {"interactiveMode": "Never"}}, namespace
    )


def binding(user, role, namespace=None):
    """Of a ClusterRole, in a namespace or everywhere."""
    group = "rbac.authorization.k8s.io"
    name = f"{user.rpartition(':')[2]}-{role}"
    return {
        "apiVersion": f"{group}/v1",
        "kind": "RoleBinding" if namespace else "ClusterRoleBinding",
        "metadata": {"name": name} | ({"namespace": namespace} if namespace else {}),
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": role},
        "subjects": [{"apiGroup": group, "kind": "User", "name": user}],
    }
