"""The cluster's policies and ProfilingNodes: listed once, and kept current if asked.

One thread for each kind watches from where its list ended. After any failure it lists again, and
so learns of what was deleted meanwhile. Until then the overview is of the last list, and ages.
"""

import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Generic, TypeVar

from fleetprof.api.names import (
    NODE_PLURAL,
    POD_POLICY_KIND,
    POD_POLICY_PLURAL,
    POLICY_KIND,
    POLICY_PLURAL,
)
from fleetprof.api.spec_model import nearest
from fleetprof.api.values import show
from fleetprof.errors import BadInputError, FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof_cli.options.cluster import PolicyName
from fleetprof_client.kube.cluster import Body, Cluster
from fleetprof_client.overview.judge import overview_of
from fleetprof_client.overview.model import Overview
from fleetprof_client.overview.objects import Node, Policy, label_of, read_node, read_policy

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 5.0

T = TypeVar("T")


class _Kind(Generic[T]):
    def __init__(
        self,
        cluster: Cluster,
        plural: str,
        namespace: str,
        read: Callable[[Body], T],
        news: threading.Event,
    ) -> None:
        self._cluster, self._plural, self._read, self._news = cluster, plural, read, news
        self._namespace = namespace
        self.problem: str | None = None
        self.fatal: Exception | None = None
        self._list()

    def _list(self) -> None:
        objects = {}
        for page in self._cluster.pages(self._plural, self._namespace):
            objects.update({_key(body): self._read(body) for body in page.items})
            self._version = page.resource_version
        self.objects: dict[str, T] = objects

    def follow(self) -> None:
        pause_s, listed, first = _FIRST_PAUSE_S, True, True
        while True:
            try:
                if not listed:
                    self._list()
                    listed, self.problem = True, None
                    self._news.set()
                self._watch()
                pause_s = _FIRST_PAUSE_S
            except FleetprofError as error:
                status = error.status if isinstance(error, ApiError) else None
                # Later on, a server that is starting refuses everyone until it has read its roles.
                if first and status == HTTPStatus.FORBIDDEN:
                    self.fatal = error
                elif status != HTTPStatus.GONE:
                    self.problem = str(error)
                listed, pause_s = False, min(2 * pause_s, _LONGEST_PAUSE_S)
            except Exception as error:  # A dead thread must not leave a view that looks live.
                self.fatal = error
            self._news.set()
            if self.fatal:
                return
            first = False
            time.sleep(pause_s)

    def _watch(self) -> None:
        for type, body in self._cluster.watch(self._plural, self._version, self._namespace):
            metadata = body["metadata"]
            self._version = metadata["resourceVersion"]
            if type == "BOOKMARK":
                continue
            if type == "DELETED":
                self.objects.pop(_key(body), None)
            else:
                self.objects[_key(body)] = self._read(body)
            self._news.set()


class Feed:
    def __init__(self, cluster: Cluster, only: PolicyName | None, namespace: str | None) -> None:
        """Raises BadInputError where there is no policy named `only`."""
        self._cluster = cluster
        self._news = threading.Event()
        self._policies: list[_Kind[Policy]] = []
        self._nodes: _Kind[Node] | None = None
        self._only: str | None = None
        self._unseen = ""
        is_tenant = self._list_all(namespace) if only is None else self._list_one(only)
        try:
            self._nodes = _Kind(cluster, NODE_PLURAL, "", self._read_node, self._news)
        except ApiError as error:
            # A policy's own status has its worst nodes, which is all that a tenant may see.
            if not is_tenant or error.status != HTTPStatus.FORBIDDEN:
                raise

    def _read_node(self, body: Body) -> Node:
        return read_node(body, self._only)

    def _add(self, plural: str, namespace: str = "") -> ApiError | None:
        """Returns the error where the user may not list these, or the cluster has no such kind."""
        try:
            self._policies.append(_Kind(self._cluster, plural, namespace, read_policy, self._news))
        except ApiError as error:
            is_older = error.status == HTTPStatus.NOT_FOUND and plural == POD_POLICY_PLURAL
            if error.status != HTTPStatus.FORBIDDEN and not is_older:
                raise
            return error
        return None

    def _list_all(self, namespace: str | None) -> bool:
        """As much as the user may read. Returns whether that is tenants' policies alone."""
        refused = self._add(POLICY_PLURAL)
        lacking = self._add(POD_POLICY_PLURAL, namespace or "")
        unseen = ["ProfilingPolicies"] if refused else []
        if lacking and lacking.status == HTTPStatus.FORBIDDEN:
            own = None if namespace else self._cluster.default_namespace()
            sees_own = own is not None and self._add(POD_POLICY_PLURAL, own) is None
            unseen.append(f"PodProfilingPolicies{f' outside {own}' if sees_own else ''}")
        if not self._policies:
            if namespace and lacking:
                raise lacking
            raise ApiError(f"{refused}. To see one namespace's policies, add -n NAMESPACE")
        if unseen:
            self._unseen = f"Left out, as you may not list them: {' and '.join(unseen)}."
        return refused is not None

    def _list_one(self, only: PolicyName) -> bool:
        """Returns whether it is a tenant's, as a bare name is to one who may list no other."""
        refused, namespace = None, ""
        if only.kind != POD_POLICY_KIND:
            refused = self._add(POLICY_PLURAL)
        if refused and only.kind == POLICY_KIND:
            raise refused
        if not self._policies:
            namespace = only.namespace or self._cluster.default_namespace()
            if lacking := self._add(POD_POLICY_PLURAL, namespace):
                raise refused or lacking
        self._only = label_of(namespace, only.name)
        names = [policy.name for policy in self._policies[0].objects.values()]
        if only.name not in names:
            near = nearest(only.name, names)
            hint = f"Did you mean {near}?" if near else "`fleetprof status` lists those there are."
            if only.kind is None and not namespace and not near:
                hint += " For a PodProfilingPolicy, write ppp/NAME."
            kind = POD_POLICY_KIND if namespace else POLICY_KIND
            where = namespace and f" in namespace {namespace}"
            raise BadInputError(f"there is no {kind} {show(only.name)}{where}. {hint}")
        return bool(namespace)

    @property
    def _kinds(self) -> list[_Kind[Policy] | _Kind[Node]]:
        return [*self._policies, *filter(None, [self._nodes])]

    def follow(self) -> None:
        for kind in self._kinds:
            threading.Thread(target=kind.follow, daemon=True).start()

    def wait(self, timeout_s: float) -> None:
        """Return when something may have changed. Raises what keeps the feed from going on."""
        self._news.wait(timeout_s)
        self._news.clear()
        for kind in self._kinds:
            if kind.fatal:
                raise kind.fatal

    @property
    def problem(self) -> str | None:
        """Why the overview is not current, if it isn't."""
        return next(filter(None, (kind.problem for kind in self._kinds)), None)

    def overview(self) -> Overview:
        # A dict is copied in one step, which no other thread can interrupt.
        policies = [policy for kind in self._policies for policy in kind.objects.copy().values()]
        nodes = self._nodes.objects.copy() if self._nodes else {}
        overview = overview_of(policies, nodes.values(), self._only, datetime.now(UTC))
        return overview._replace(unseen=self._unseen)


def _key(body: Body) -> str:
    return label_of(body["metadata"].get("namespace"), body["metadata"]["name"])
