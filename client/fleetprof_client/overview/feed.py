"""The cluster's policies and ProfilingNodes: listed once, and kept current if asked.

Each kind is followed in a thread of its own. After a failure the overview is of the last list, and
ages.
"""

import threading
from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus
from typing import TypeVar

from fleetprof.api.names import (
    NODE_PLURAL,
    POD_POLICY_KIND,
    POD_POLICY_PLURAL,
    POLICY_KIND,
    POLICY_PLURAL,
)
from fleetprof.api.spec_model import nearest
from fleetprof.api.values import show
from fleetprof.daemon.backoff import Backoff
from fleetprof.errors import BadInputError, FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body, ListWatch, run_blocking
from fleetprof_client.kube.cluster import Access, Cluster
from fleetprof_client.overview.judge import overview_of
from fleetprof_client.overview.model import Overview
from fleetprof_client.overview.objects import Node, Policy, read_node, read_policy
from fleetprof_client.policy_names import PolicyName, label_of

T = TypeVar("T")


class _Collection(ListWatch[T]):
    watch_s = (45, 45)

    def __init__(
        self,
        cluster: Cluster,
        plural: str,
        namespace: str,
        read: Callable[[Body], T],
        changed: threading.Event,
    ) -> None:
        """Makes the first list."""
        super().__init__(cluster.transport, Access("list", plural, namespace).path, Backoff(1, 5))
        self._read, self._changed, self._is_first_watch = read, changed, True
        self.problem: str | None = None
        self.fatal: Exception | None = None
        run_blocking(self.list())

    def read(self, body: Body) -> T:
        return self._read(body)

    def on_list(self) -> None:
        self.problem = None
        self._changed.set()

    def on_watch(self) -> None:
        self._is_first_watch = False

    def on_change(self, old: T | None, new: T | None) -> None:
        self._changed.set()

    def on_pause(self, failure: Exception | None) -> None:
        # Later on, a server that is starting refuses everyone until it has read its roles.
        is_refused = isinstance(failure, ApiError) and failure.status == HTTPStatus.FORBIDDEN
        if isinstance(failure, FleetprofError) and not (is_refused and self._is_first_watch):
            self.problem = str(failure)
        elif failure is not None:
            self.fatal, self.is_stopped = failure, True
        self._is_first_watch = False
        self._changed.set()


class Feed:
    def __init__(self, cluster: Cluster, only: PolicyName | None, namespace: str | None) -> None:
        """Raises BadInputError where there is no policy named `only`."""
        self._cluster = cluster
        self._changed = threading.Event()
        self._policies: list[_Collection[Policy]] = []
        self._nodes: _Collection[Node] | None = None
        self._only: str | None = None
        self._unseen = ""
        is_tenant = self._list_all(namespace) if only is None else self._list_one(only)
        try:
            self._nodes = _Collection(cluster, NODE_PLURAL, "", self._read_node, self._changed)
        except ApiError as error:
            # A policy's own status has its worst nodes, which is all that a tenant may see.
            if not is_tenant or error.status != HTTPStatus.FORBIDDEN:
                raise

    def _read_node(self, body: Body) -> Node:
        return read_node(body, self._only)

    def _add(self, plural: str, namespace: str = "") -> ApiError | None:
        """Returns the error where the user may not list these, or the cluster has no such kind."""
        try:
            self._policies.append(
                _Collection(self._cluster, plural, namespace, read_policy, self._changed)
            )
        except ApiError as error:
            lacks_crd = error.status == HTTPStatus.NOT_FOUND and plural == POD_POLICY_PLURAL
            if error.status != HTTPStatus.FORBIDDEN and not lacks_crd:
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
    def _collections(self) -> list[_Collection[Policy] | _Collection[Node]]:
        return [*self._policies, *filter(None, [self._nodes])]

    def follow(self) -> None:
        for each in self._collections:
            threading.Thread(
                target=run_blocking, args=(each.run(is_listed=True),), daemon=True
            ).start()

    def wait(self, timeout_s: float) -> None:
        """Return when something may have changed. Raises what keeps the feed from going on."""
        self._changed.wait(timeout_s)
        self._changed.clear()
        for each in self._collections:
            if each.fatal:
                raise each.fatal

    @property
    def problem(self) -> str | None:
        """Why the overview is not current, if it isn't."""
        return next(filter(None, (each.problem for each in self._collections)), None)

    def overview(self) -> Overview:
        # A dict is copied in one step, which no other thread can interrupt.
        policies = [policy for each in self._policies for policy in each.objects.copy().values()]
        nodes = self._nodes.objects.copy() if self._nodes else {}
        overview = overview_of(policies, nodes.values(), self._only, datetime.now(UTC))
        return overview._replace(unseen=self._unseen)
