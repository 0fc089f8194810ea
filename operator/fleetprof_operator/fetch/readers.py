"""Lets whoever may create a ProfileRequest find the operator and call its fetch port.

A fetch needs two rights that no binding in a team's namespace can give: to read the admission
policy, and to use the API server's proxy to the operator's Service. Neither yields a profile. So
that granting a team stays one binding, the leader follows the cluster's RBAC, and keeps every
subject that may create a request anywhere in the two bindings that give those rights.

It may change those two alone, and the API server lets nobody change a binding's role.
"""

import asyncio
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from fleetprof.api.names import GROUP
from fleetprof.api.profile_request import PLURAL
from fleetprof.base.listing import some
from fleetprof.daemon.backoff import Backoff
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body, ListWatch
from fleetprof_operator.kube.client import MERGE_PATCH, Kube
from fleetprof_operator.logs import FailureLog

MAX_BYTES = 512 << 10
"""Of a binding's subjects. etcd takes an object of three times as much."""
_RBAC = "/apis/rbac.authorization.k8s.io/v1"
_ROLES, _BINDINGS = ("Role", "ClusterRole"), ("RoleBinding", "ClusterRoleBinding")
_PAUSE_S = 0.2
_RETRY_S = 5.0
_FAILED = "cannot let new readers fetch; will retry"

logger = logging.getLogger(__name__)


class Subject(NamedTuple):
    kind: str
    name: str
    namespace: str = ""

    @classmethod
    def of(cls, body: Body, binding_namespace: str) -> "Subject":
        is_account = body["kind"] == "ServiceAccount"
        namespace = (body.get("namespace") or binding_namespace) if is_account else ""
        return cls(body["kind"], body["name"], namespace)

    def to_api(self) -> dict[str, str]:
        return {field: value for field, value in self._asdict().items() if value}


_NEVER_BOUND = {
    # A tenant must not be able to open the port to the world.
    Subject("Group", "system:authenticated"),
    Subject("Group", "system:unauthenticated"),
    Subject("User", "system:anonymous"),
    # It needs no binding, and admission policies often refuse one.
    Subject("Group", "system:masters"),
}


class _Key(NamedTuple):
    kind: str
    namespace: str
    name: str


class _Grant(NamedTuple):
    """A role that allows requests, or any binding."""

    key: _Key
    role: _Key
    subjects: frozenset[Subject] = frozenset()


def allows_requests(role: Body) -> bool:
    """As RBAC matches a rule. One with resourceNames never allows a `create`."""
    wanted = {"verbs": "create", "apiGroups": GROUP, "resources": PLURAL}
    return any(
        not rule.get("resourceNames")
        and all({word, "*"} & set(rule.get(field) or ()) for field, word in wanted.items())
        for rule in role.get("rules") or ()
    )


def within_limit(granted: Mapping[str, set[Subject]], home: str) -> tuple[set[Subject], list[str]]:
    """The subjects that fit in a binding, and the namespaces of those that don't.

    The cluster's own grants come first, and then the namespaces that ask for least, so one that
    binds thousands of names crowds out only itself.
    """

    def size(subjects: Iterable[Subject]) -> int:
        return sum(len(json.dumps(subject.to_api())) for subject in subjects)

    chosen: set[Subject] = set()
    bytes_left, left_out = MAX_BYTES, []
    for namespace in sorted(granted, key=lambda n: (n not in ("", home), size(granted[n]), n)):
        if (needed := size(granted[namespace] - chosen)) <= bytes_left:
            chosen |= granted[namespace]
            bytes_left -= needed
        else:
            left_out.append(namespace)
    return chosen, left_out


class _Grants(ListWatch[_Grant]):
    """Of one kind, in all namespaces."""

    def __init__(self, kube: Kube, kind: str, notify: Callable[[_Grant | None], None]) -> None:
        """`notify` is given what has changed, or None after a list."""
        super().__init__(kube.transport(), f"{_RBAC}/{kind.lower()}s", Backoff(_PAUSE_S, _RETRY_S))
        self._kind, self._notify, self._failures = kind, notify, FailureLog(logger, _FAILED)
        self.is_listed = False

    def read(self, body: Body) -> _Grant | None:
        key = _Key(self._kind, body["metadata"].get("namespace", ""), body["metadata"]["name"])
        if key.kind in _ROLES:
            return _Grant(key, key) if allows_requests(body) else None
        kind, name = body["roleRef"]["kind"], body["roleRef"]["name"]
        role = _Key(kind, key.namespace if kind == "Role" else "", name)
        subjects = (Subject.of(each, key.namespace) for each in body.get("subjects") or ())
        return _Grant(key, role, frozenset(subjects))

    def on_list(self) -> None:
        self.is_listed = True
        self._notify(None)

    def on_change(self, old: _Grant | None, new: _Grant | None) -> None:
        self._notify(new or old)  # A binding's role never changes.

    def on_pause(self, failure: Exception | None) -> None:
        if failure is not None:
            self._failures.add(failure)


class Readers:
    def __init__(self, kube: Kube, home: str, name: str) -> None:
        """`name` is of a RoleBinding in the namespace `home`, and of a ClusterRoleBinding."""
        self._kube = kube
        self._home = home
        # Clients wait for the second, so it is written last.
        self._own = _Key("RoleBinding", home, name), _Key("ClusterRoleBinding", "", name)
        self._grants = {kind: _Grants(kube, kind, self._note) for kind in _ROLES + _BINDINGS}
        self._roles: set[_Key] = set()
        """Those that allowed requests when the subjects were last worked out."""
        self._changed = asyncio.Event()
        self._left_out: list[str] = []

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for grants in self._grants.values():
                group.create_task(grants.run())
            group.create_task(self._write())

    def _note(self, grant: _Grant | None) -> None:
        if (
            not grant
            or grant.key.kind in _ROLES
            or grant.role in self._roles
            or grant.key in self._own
        ):
            self._changed.set()

    def _all(self, kinds: Iterable[str]) -> Iterator[_Grant]:
        for kind in kinds:
            yield from self._grants[kind].objects.values()

    def _wanted(self) -> set[Subject]:
        self._roles = {role.key for role in self._all(_ROLES)}
        granted: dict[str, set[Subject]] = defaultdict(set)
        for binding in self._all(_BINDINGS):
            if binding.role in self._roles:
                granted[binding.key.namespace] |= binding.subjects - _NEVER_BOUND
        wanted, left_out = within_limit(granted, self._home)
        if left_out and left_out != self._left_out:
            logger.warning(
                "these namespaces have too many readers, who can't fetch; bind groups instead",
                extra={"namespaces": some(left_out)},
            )
        self._left_out = left_out
        return wanted

    async def _write(self) -> None:
        failures = FailureLog(logger, _FAILED)
        while True:
            await self._changed.wait()
            self._changed.clear()
            # Judged by part of the lists, readers would lose their rights at each failover.
            if not all(each.is_listed for each in self._grants.values()):
                continue
            wanted = self._wanted()
            bound = {
                each.key: each.subjects for each in self._all(_BINDINGS) if each.key in self._own
            }
            try:
                for key in self._own:
                    if bound.get(key) != frozenset(wanted):
                        await self._bind(key, wanted)
            except ApiError as error:
                failures.add(error)
                await asyncio.sleep(_RETRY_S)
                self._changed.set()
            await asyncio.sleep(_PAUSE_S)

    async def _bind(self, key: _Key, subjects: set[Subject]) -> None:
        scope = key.namespace and f"/namespaces/{key.namespace}"
        path = f"{_RBAC}{scope}/{key.kind.lower()}s/{key.name}"
        patch = {"subjects": [subject.to_api() for subject in sorted(subjects)]}
        await self._kube.request("PATCH", path, patch, content_type=MERGE_PATCH)
