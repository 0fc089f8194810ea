"""The cluster's namespaces, and which of them each policy's namespaceSelector matches."""

import heapq
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from fleetprof.api.pod_target import PodTarget
from fleetprof.kube.list_watch import Body

MAX_SELECTED = 5000
"""For one policy. The oldest, so that a new namespace never displaces another."""


class _Namespace(NamedTuple):
    uid: str
    created: str
    labels: Mapping[str, str]


class Selection:
    """What one policy's selector matches, among the namespaces that it names, if it names any."""

    def __init__(self, pods: PodTarget) -> None:
        self._selector, self._named = pods.namespace_selector, frozenset(pods.namespaces)
        self.matching: dict[str, str] = {}
        """When each was created."""

    def consider(self, name: str, namespace: _Namespace | None) -> bool:
        """Returns whether that changed the selection."""
        before = self.matching.pop(name, None)
        may_match = namespace is not None and (not self._named or name in self._named)
        if namespace and may_match and self._selector and self._selector.matches(namespace.labels):
            self.matching[name] = namespace.created
        changed = self.matching.get(name) != before
        if changed:
            vars(self).pop("names", None)
        return changed

    @cached_property
    def names(self) -> list[str]:
        """What agents are told. Every node's assignment needs it, so it is worked out once."""
        matching = self.matching
        return sorted(heapq.nsmallest(MAX_SELECTED, matching, key=lambda n: (matching[n], n)))


class Namespaces:
    """A namespace's change costs time in proportion to the policies that have a selector."""

    def __init__(self) -> None:
        self.selections: dict[str, Selection] = {}
        """By the policy's UID."""
        self.problem: str | None = None
        """Why the namespaces can't be read. Selections are then as last known, or empty."""
        self._known: dict[str, _Namespace] = {}

    def select(self, policy_uid: str, pods: PodTarget | None) -> None:
        self.selections.pop(policy_uid, None)
        if pods is not None and pods.namespace_selector is not None:
            selection = self.selections[policy_uid] = Selection(pods)
            for name, namespace in self._known.items():
                selection.consider(name, namespace)

    def put(self, body: Body) -> set[str]:
        """Returns the policies whose selection changed."""
        metadata = body["metadata"]
        namespace = self._known[metadata["name"]] = _Namespace(
            metadata["uid"],
            metadata.get("creationTimestamp", ""),
            dict(metadata.get("labels") or {}),
        )
        return self._reconsider(metadata["name"], namespace)

    def remove(self, name: str, uid: str) -> set[str]:
        if name not in self._known or self._known[name].uid != uid:
            return set()  # The name already belongs to its successor.
        del self._known[name]
        return self._reconsider(name, None)

    def _reconsider(self, name: str, namespace: _Namespace | None) -> set[str]:
        return {uid for uid, each in self.selections.items() if each.consider(name, namespace)}
