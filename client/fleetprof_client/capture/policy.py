"""A capture's policy in the cluster: of the kind that the user may create, and always removed.

It has a duration of its own, so sampling ends even if this process is killed. The object that
would then be left is removed by the next capture in its place.
"""

import contextlib
import math
import os
import signal
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import NamedTuple

from fleetprof.api import names
from fleetprof.api.protocol import State
from fleetprof.api.status import Condition, PolicyStatus
from fleetprof.errors import FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.verdict.conditions import READY
from fleetprof_client.capture.workload import Workload
from fleetprof_client.kube.cluster import Access, Cluster
from fleetprof_client.overview.objects import read_policy
from fleetprof_client.policy_names import label_of, reference

LABEL = f"{names.GROUP}/capture"
START_S = 30
"""The most that agents may take to start. The policy lasts this much longer than the capture."""

_VERBS = ("create", "get", "delete")
_INTERVAL_S = 5
# A capture is short and watched, so it may cost more than a policy that stays.
_BUDGET = {"maxCPUTax": "5%", "maxTargetSlowdown": "10%"}
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Settings(NamedTuple):
    kind: ProfileKind
    duration_s: float
    container: str | None
    parts: dict[str, Body]
    """Of the spec, from flags."""


class Capture:
    """Making one checks the permissions, and changes nothing."""

    def __init__(self, cluster: Cluster, workload: Workload, role: Callable[[str], str]) -> None:
        self._cluster, self._workload = cluster, workload
        stem = workload.name[:30].rstrip(".-")
        self._name = f"profile-{stem}-{os.urandom(3).hex()}"
        self._plural, self._namespace = names.POLICY_PLURAL, ""
        if self._lacking():
            self._plural, self._namespace = names.POD_POLICY_PLURAL, workload.namespace
            if lacking := self._lacking():
                raise FleetprofError(
                    f"you need permission to {lacking}. The ClusterRole {role('tenant-edit')} "
                    f"grants it, with a RoleBinding there; {role('admin')}, bound for the whole "
                    "cluster, captures without a tenant's caps"
                )
        self.label = label_of(self._namespace, self._name)

    def __str__(self) -> str:
        return reference(self.label)

    @contextlib.contextmanager
    def applied(self, settings: Settings, say: Callable[[str], None]) -> Iterator[None]:
        self._remove_expired()
        manifest = self._manifest(settings)
        with _interruptible():
            try:
                # Inside, since an interrupted request may have been carried out.
                self._cluster.call(self._access("create"), manifest, fieldValidation="Strict")
                yield
            finally:
                for number in _ENDINGS:
                    signal.signal(number, signal.SIG_IGN)
                self._remove(say)

    def status(self) -> PolicyStatus | None:
        """None once it is gone."""
        try:
            return read_policy(self._cluster.call(self._access("get", self._name))).status
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    def _access(self, verb: str, name: str = "") -> Access:
        return Access(verb, self._plural, self._namespace, name=name)

    def _lacking(self) -> Access | None:
        wanted = (self._access(verb) for verb in _VERBS)
        return next((access for access in wanted if not self._cluster.may(access)), None)

    def _manifest(self, settings: Settings) -> Body:
        workload, is_tenant = self._workload, bool(self._namespace)
        pods: Body = {} if is_tenant else {"namespaces": [workload.namespace]}
        pods |= {"selector": workload.selector} if workload.selector else {}
        pods |= {"containers": [settings.container]} if settings.container else {}
        # A verdict takes a whole interval, so a short capture needs short ones.
        interval_s = _INTERVAL_S if is_tenant else min(settings.duration_s // 4, _INTERVAL_S) or 1
        budget = {"action": "Throttle"} | ({} if is_tenant else _BUDGET)
        spec = settings.parts | {
            "target": {"pods": pods or {"all": True}},
            "profiles": [settings.kind],
            "collection": {"interval": f"{interval_s:.0f}s"},
            "budget": budget | settings.parts.get("budget", {}),
            # Or it would take the pods' series from the policy that exports them all along.
            "export": False,
            "duration": f"{math.ceil(settings.duration_s) + START_S}s",
            **({"nodeNames": sorted(workload.nodes or ())} if workload.kind == "Pod" else {}),
        }
        return {
            "apiVersion": names.API_VERSION,
            "kind": names.POD_POLICY_KIND if is_tenant else names.POLICY_KIND,
            "metadata": {"name": self._name, "labels": {LABEL: "true"}},
            "spec": spec,
        }

    def _remove(self, say: Callable[[str], None]) -> None:
        try:
            self._cluster.call(self._access("delete", self._name))
        except FleetprofError as error:
            if not (isinstance(error, ApiError) and error.status == HTTPStatus.NOT_FOUND):
                scope = self._namespace and f" -n {self._namespace}"
                say(
                    f"{self} may be left, though it stops sampling by itself. Remove it with "
                    f"`kubectl delete {self._plural} {self._name}{scope}`. The cause: {error}"
                )
        else:
            say(f"Removed {self}.")

    def _remove_expired(self) -> None:
        """They count against the number of policies that a namespace may have."""
        with contextlib.suppress(ApiError):
            for body in self._cluster.call(self._access("list"), labelSelector=LABEL)["items"]:
                policy = read_policy(body)
                ready = condition(policy.status, READY)
                is_current = policy.status.observed_generation == policy.generation
                if is_current and ready and ready.reason == State.EXPIRED:
                    unchanged = {"resourceVersion": body["metadata"]["resourceVersion"]}
                    access = self._access("delete", policy.name)
                    self._cluster.call(access, {"preconditions": unchanged})


def condition(status: PolicyStatus, type: str) -> Condition | None:
    return next((each for each in status.conditions if each.type == type), None)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """A closed terminal or a `kill` does what Ctrl-C does, unless it is being ignored."""

    def interrupt(*_: object) -> None:
        for number in _ENDINGS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: signal.getsignal(number) for number in _ENDINGS}
    for number, handler in before.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
