"""The client's side of a ProfileRequest: fleetprof.api.profile_request has the steps."""

import json
import time
from collections.abc import Generator
from http import HTTPStatus

import urllib3

from fleetprof.api import profile_request as api
from fleetprof.api.reply import Event
from fleetprof.errors import FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof_client.fetch.query import Query
from fleetprof_client.fetch.reply_reader import ReplyError, read_reply
from fleetprof_client.kube.cluster import Access, Cluster, cause_of

_TIMEOUT_S = 30.0
_PAUSE_S = 1.0
_TRY_AGAIN = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)
_GRANT_S = 5.0
"""How long the operator may take to follow a new reader's binding."""
_USUAL = api.Gateway("fleetprof", "fleetprof-operator")
"""For the words to a user who may not look it up."""
_FOR_READERS = (
    "The operator grants that to every reader of profiles. Ask an administrator whether it runs, "
    "and whether the chart's fetch.clientGroups leaves you out"
)


class Client:
    """Making one checks every permission that a fetch needs."""

    def __init__(self, cluster: Cluster, namespace: str | None) -> None:
        """`namespace` is whose samples will do. None asks for all, or else for the context's."""
        self._cluster = cluster
        self.gateway = _USUAL
        self.gateway = self._discover(namespace)
        self.confined_to = ""
        if not cluster.may(Access("create", api.PLURAL, self.gateway.namespace)):
            self.confined_to = namespace or cluster.default_namespace()
            if not cluster.may(wanted := Access("create", api.PLURAL, self.confined_to)):
                raise self._no_role(wanted, is_chosen=namespace is not None)
        service = f"https:{self.gateway.service}:{api.PORT_NAME}"
        proxy = Access("create", "services/proxy", self.gateway.namespace, "", service)
        if not cluster.may(proxy):
            raise FleetprofError(f"you need permission to {proxy}. {_FOR_READERS}")

    def role(self, suffix: str) -> str:
        """The name of one of the chart's roles in this cluster."""
        return f"{self.gateway.service.removesuffix('-operator')}-{suffix}"

    def events(self, query: Query) -> Generator[Event, None, None]:
        """Raises ReplyError once the reply has begun, and other errors before."""
        namespace, secret = self.confined_to or self.gateway.namespace, api.new_secret()
        request = api.manifest(query.spec(self._who_am_i(), api.hash_of(secret)))
        created = self._cluster.call(Access("create", api.PLURAL, namespace), request)
        path = self.gateway.redeem_path(namespace, created["metadata"]["name"])
        headers = {api.SECRET_HEADER: secret, "Accept": "*/*"}
        deadline_s = time.monotonic() + _TIMEOUT_S
        while True:
            with self._cluster.open("POST", path, None, headers) as response:
                if response.status == HTTPStatus.OK:
                    yield from read_reply(lambda length: _read(response, length))
                    return
                error = self._cluster.error_in(response, "the operator did not give the profile")
            if error.status not in _TRY_AGAIN:
                raise error
            if time.monotonic() > deadline_s:
                raise FleetprofError(
                    f"{error}. Check that it runs, in the namespace {self.gateway.namespace}, and "
                    f"that the API server can reach its Service {self.gateway.service}"
                )
            time.sleep(_PAUSE_S)

    def _discover(self, namespace: str | None) -> api.Gateway:
        policy = f"the ValidatingAdmissionPolicy {api.ADMISSION_POLICY}"
        wanted = Access("create", api.PLURAL, namespace or self._cluster.default_namespace())
        usual = wanted._replace(namespace=_USUAL.namespace)
        deadline_s = time.monotonic() + _GRANT_S
        while True:
            with self._cluster.open("GET", api.DISCOVERY_PATH) as response:
                if response.status == HTTPStatus.OK:
                    return api.Gateway.of(json.loads(response.read()))
                error = self._cluster.error_in(response, f"cannot read {policy}")
            if error.status == HTTPStatus.NOT_FOUND:
                raise FleetprofError(
                    f"this cluster serves no profiles: it lacks {policy}. Check the context, or "
                    "install or upgrade the chart, with fetching enabled"
                )
            if error.status != HTTPStatus.FORBIDDEN:
                raise error
            if not (self._cluster.may(wanted) or self._cluster.may(usual)):
                raise self._no_role(wanted, is_chosen=namespace is not None)
            if time.monotonic() > deadline_s:
                raise FleetprofError(f"you need permission to get {policy}. {_FOR_READERS}")
            time.sleep(_PAUSE_S)

    def _who_am_i(self) -> str:
        access = Access("create", "selfsubjectreviews", group="authentication.k8s.io")
        return str(self._cluster.call(access, api.WHO_AM_I)["status"]["userInfo"]["username"])

    def _no_role(self, wanted: Access, is_chosen: bool) -> ApiError:
        words = (
            f"you need permission to {wanted}. The ClusterRole {self.role('profile-reader')} "
            f"grants it: a RoleBinding there reads that namespace's profiles, and one in "
            f"{self.gateway.namespace} reads all"
        )
        hint = "" if is_chosen else ". If you have it in another namespace, add -n NAMESPACE"
        return ApiError(words + hint, HTTPStatus.FORBIDDEN)


def _read(response: urllib3.BaseHTTPResponse, length: int) -> bytes:
    try:
        return response.read1(length)
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise ReplyError(f"the operator's reply was cut off: {cause_of(error)}") from error
