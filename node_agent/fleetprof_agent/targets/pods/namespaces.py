"""Which namespace a pod is in, by UID: a name can be deleted, and taken by somebody else.

A Pod does not say, so its namespace is read when the pod is first seen. A namespace outlasts its
pods unless its removal is forced, and a pod that is older than the namespace shows that it was.
"""

import logging
from http import HTTPStatus

from fleetprof.kube.errors import ApiError
from fleetprof_agent.system.api_server import ApiServer
from fleetprof_agent.targets.pods.record import GONE

logger = logging.getLogger(__name__)


class NamespaceUids:
    """For the pod feed's thread."""

    def __init__(self, api: ApiServer) -> None:
        self._api = api
        self._read: dict[str, tuple[str, str] | None] = {}
        self._has_warned = False

    def look_afresh(self) -> None:
        """Until this is called, one reading of a namespace serves all of its pods."""
        self._read = {}

    def uid_for(self, namespace: str, pod_created: str) -> str:
        """Empty for an agent that may not read namespaces. Raises ApiError."""
        if namespace not in self._read:
            self._read[namespace] = self._get(namespace)
        if (found := self._read[namespace]) is None:
            return ""
        uid, created = found
        # Both are the API server's own times, in UTC and of one length.
        return uid if created <= pod_created else GONE

    def _get(self, namespace: str) -> tuple[str, str] | None:
        try:
            metadata = self._api.get(f"/api/v1/namespaces/{namespace}")["metadata"]
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return GONE, ""
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            if not self._has_warned:
                effect = "a namespace is told from an earlier one of its name only by time"
                logger.warning("may not get namespaces", extra={"effect": effect})
            self._has_warned = True
            return None
        return metadata["uid"], metadata["creationTimestamp"]
