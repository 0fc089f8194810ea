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
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from fleetprof.api.names import GROUP
from fleetprof.api.profile_request import PLURAL
from fleetprof.kube.errors import ApiError
from fleetprof.listing import some
from fleetprof_operator.kube.client import MERGE_PATCH, Kube, Resource

MAX_BYTES = 512 << 10
"""Of a binding's subjects. etcd takes an object of three times as much."""
_RBAC = "/apis/rbac.authorization.k8s.io/v1"
_ROLES, _BINDINGS = ("Role", "ClusterRole"), ("RoleBinding", "ClusterRoleBinding")
_WATCH_S = 300
_PAUSE_S = 0.2
_RETRY_S = 5.0

Body = Mapping[str, Any]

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


class _Binding(NamedTuple):
    role: _Key
    subjects: frozenset[Subject]


def allows_requests(role: Body) -> bool:
    """As RBAC matches a rule. One with resourceNames never allows a `create`."""
    wanted = {"verbs": "create", "apiGroups": GROUP, "resources": PLURAL}
    return any(
        not rule.get("resourceNames")
        and all({word, "*"} & set(rule.get(field) or ()) for field, word in wanted.items())
        for rule in role.get("rules") or ()
    )


def within_room(granted: Mapping[str, set[Subject]], home: str) -> tuple[set[Subject], list[str]]:
    """The subjects that fit in a binding, and the namespaces of those that don't.

    The cluster's own grants come first, and then the namespaces that ask for least, so one that
    binds thousands of names crowds out only itself.
    """

    def size(subjects: Iterable[Subject]) -> int:
        return sum(len(json.dumps(subject.to_api())) for subject in subjects)

    chosen: set[Subject] = set()
    room, left_out = MAX_BYTES, []
    for namespace in sorted(granted, key=lambda n: (n not in ("", home), size(granted[n]), n)):
        if (needed := size(granted[namespace] - chosen)) <= room:
            chosen |= granted[namespace]
            room -= needed
        else:
            left_out.append(namespace)
    return chosen, left_out


class Readers:
    def __init__(self, kube: Kube, home: str, name: str) -> None:
        """`name` is of a RoleBinding in the namespace `home`, and of a ClusterRoleBinding."""
        self._kube = kube
        self._home = home
        # Clients wait for the second, so it is written last.
        self._own = _Key("RoleBinding", home, name), _Key("ClusterRoleBinding", "", name)
        self._roles: set[_Key] = set()
        """Those that allow requests."""
        self._bindings: dict[_Key, _Binding] = {}
        self._listed: set[str] = set()
        self._changed = asyncio.Event()
        self._left_out: list[str] = []

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for kind in (*_ROLES, *_BINDINGS):
                group.create_task(self._follow(kind))
            group.create_task(self._write())

    async def _follow(self, kind: str) -> None:
        resource, warn = Resource(kind, f"{_RBAC}/{kind.lower()}s"), _once_for_each_error()
        while True:
            try:
                version = await self._list(resource)
                while True:
                    async for change, body in self._kube.watch(resource.path, version, _WATCH_S):
                        version = body["metadata"]["resourceVersion"]
                        if change == "DELETED":
                            self._forget(_key_of(kind, body))
                        else:
                            self._keep(_key_of(kind, body), body)
                    await asyncio.sleep(_PAUSE_S)
            except ApiError as error:
                if error.status != HTTPStatus.GONE:
                    warn(error)
                await asyncio.sleep(_PAUSE_S if error.status == HTTPStatus.GONE else _RETRY_S)

    async def _list(self, resource: Resource) -> str:
        gone = {key for key in (*self._roles, *self._bindings) if key.kind == resource.kind}
        async for page in self._kube.pages(resource):
            for body in page["items"] or ():
                self._keep(key := _key_of(resource.kind, body), body)
                gone.discard(key)
        for key in gone:
            self._forget(key)
        self._listed.add(resource.kind)
        self._changed.set()
        return str(page["metadata"]["resourceVersion"])

    def _keep(self, key: _Key, body: Body) -> None:
        self._forget(key)
        if key.kind in _BINDINGS:
            kind, name = body["roleRef"]["kind"], body["roleRef"]["name"]
            role = _Key(kind, key.namespace if kind == "Role" else "", name)
            subjects = (Subject.of(each, key.namespace) for each in body.get("subjects") or ())
            self._bindings[key] = _Binding(role, frozenset(subjects))
        elif allows_requests(body):
            self._roles.add(key)
        self._note_change(key)

    def _forget(self, key: _Key) -> None:
        self._note_change(key)
        self._roles.discard(key)
        self._bindings.pop(key, None)

    def _note_change(self, key: _Key) -> None:
        role = binding.role if (binding := self._bindings.get(key)) else key
        if role in self._roles or key in self._own:
            self._changed.set()

    def _wanted(self) -> set[Subject]:
        granted: dict[str, set[Subject]] = defaultdict(set)
        for key, binding in self._bindings.items():
            if binding.role in self._roles:
                granted[key.namespace] |= binding.subjects - _NEVER_BOUND
        wanted, left_out = within_room(granted, self._home)
        if left_out and left_out != self._left_out:
            logger.warning(
                "these namespaces have too many readers, who can't fetch; bind groups instead",
                extra={"namespaces": some(left_out)},
            )
        self._left_out = left_out
        return wanted

    async def _write(self) -> None:
        warn = _once_for_each_error()
        while True:
            await self._changed.wait()
            self._changed.clear()
            # Judged by part of the lists, readers would lose their rights at each failover.
            if not self._listed.issuperset(_ROLES + _BINDINGS):
                continue
            wanted = self._wanted()
            try:
                for key in self._own:
                    if key not in self._bindings or self._bindings[key].subjects != wanted:
                        await self._bind(key, wanted)
            except ApiError as error:
                warn(error)
                await asyncio.sleep(_RETRY_S)
                self._changed.set()
            await asyncio.sleep(_PAUSE_S)

    async def _bind(self, key: _Key, subjects: set[Subject]) -> None:
        scope = key.namespace and f"/namespaces/{key.namespace}"
        path = f"{_RBAC}{scope}/{key.kind.lower()}s/{key.name}"
        patch = {"subjects": [subject.to_api() for subject in sorted(subjects)]}
        await self._kube.request("PATCH", path, patch, content_type=MERGE_PATCH)


def _key_of(kind: str, body: Body) -> _Key:
    return _Key(kind, body["metadata"].get("namespace", ""), body["metadata"]["name"])


def _once_for_each_error() -> Callable[[ApiError], None]:
    last = None

    def warn(error: ApiError) -> None:
        nonlocal last
        if str(error) != last:
            logger.warning("cannot let new readers fetch; will retry", extra={"error": str(error)})
        last = str(error)

    return warn
