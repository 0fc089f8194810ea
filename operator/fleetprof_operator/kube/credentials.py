"""The kubeconfig or the pod's service account, in the form that kopf takes."""

import ssl
from dataclasses import dataclass
from typing import Any, cast

import kopf
from kubernetes import client

from fleetprof.errors import BadInputError
from fleetprof.kube.trust import trust_as_kubectl
from fleetprof_client.kube.kubeconfig import load_configuration


@dataclass(frozen=True, kw_only=True)
class _Connection(kopf.ConnectionInfo):
    tls_server_name: str | None = None

    def as_ssl_context(self) -> ssl.SSLContext:
        """kopf has no setting for the server's name, but asyncio passes it through the context."""
        context: Any = trust_as_kubectl(super().as_ssl_context())
        if name := self.tls_server_name:
            wrap = context.wrap_bio
            context.wrap_bio = lambda *bios, **rest: wrap(*bios, **rest | {"server_hostname": name})
        return cast(ssl.SSLContext, context)


@dataclass(frozen=True)
class Credentials:
    kubeconfig: str | None = None
    context: str | None = None

    def load(self) -> kopf.ConnectionInfo:
        """Read the files afresh, since tokens rotate. It blocks while a credential plugin runs."""
        found = load_configuration(self.kubeconfig, self.context, proxy_from_environment=False)
        if found.proxy and not str(found.proxy).startswith(("http://", "https://")):
            raise BadInputError("the kubeconfig's proxy-url must start with http:// or https://")
        info = _connection_info(found)
        try:
            info.as_ssl_context()
        except (OSError, ValueError) as error:
            raise BadInputError(f"cannot use the kubeconfig's certificates: {error}") from error
        return info


def _connection_info(found: client.Configuration) -> kopf.ConnectionInfo:
    # The client has kept the header under either name, depending on its release.
    header = found.get_api_key_with_prefix("BearerToken") or found.get_api_key_with_prefix(
        "authorization"
    )
    scheme, _, token = (header or "").strip().rpartition(" ")
    return _Connection(
        server=found.host.rstrip("/"),
        ca_path=found.ssl_ca_cert,
        insecure=not found.verify_ssl,
        scheme=scheme or None,
        token=token or None,
        certificate_path=found.cert_file,
        private_key_path=found.key_file,
        proxy_url=found.proxy or None,
        tls_server_name=found.tls_server_name,
    )
