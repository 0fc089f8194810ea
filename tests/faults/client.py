"""Applies, deletes and fetches with no command to start. A fault may fail any: RequestError."""

from fleetprof.api import profile_request as requests
from fleetprof.api.reply import Answer
from fleetprof_client.fetch.reply_reader import ReplyError, read_reply
from tools.localcluster.api import RequestError, unless_absent

_APPLY = {"Content-Type": "application/apply-patch+yaml"}


class Client:
    def __init__(self, api):
        self._api = api

    def apply(self, policy):
        path = f"{self._api.path('pp', policy['metadata']['name'])}?fieldManager=faults"
        return self._api.request("PATCH", path, policy, _APPLY)

    def delete(self, name):
        with unless_absent():
            self._api.request("DELETE", self._api.path("pp", name))

    def fetch(self, policy, kind, age_s):
        """The one node's answer for the last `age_s`."""
        gateway = requests.Gateway.of(self._api.request("GET", requests.DISCOVERY_PATH))
        secret = requests.new_secret()
        spec = {"requester": "admin", "secretHash": requests.hash_of(secret), "policy": policy}
        spec |= {"profile": kind, "fromAgeMs": round(age_s * 1000), "toAgeMs": 0}
        body = requests.manifest(requests.parse_request_spec(spec))
        made = self._api.request("POST", requests.requests_path(gateway.namespace), body)
        path = gateway.redeem_path(gateway.namespace, made["metadata"]["name"])
        with self._api.opened("POST", path, headers={requests.SECRET_HEADER: secret}) as response:
            try:
                events = list(read_reply(response.read))
            except ReplyError as error:
                raise RequestError(f"the reply broke off: {error!r}") from error
        for event in events:
            if isinstance(event, Answer) and not event.end.HasField("failure"):
                return event
        raise RequestError(f"the node did not answer: {events}")
