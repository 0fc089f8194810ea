"""The pods that `deploy/NAME` and its like stand for."""

from http import HTTPStatus

from fleetprof.api.selector import MAX_SELECTOR_TERMS
from fleetprof.api.spec_model import nearest
from fleetprof.api.values import show
from fleetprof.errors import BadInputError, FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body
from fleetprof.profiles.coverage import some_names
from fleetprof_client.kube.cluster import Access, Cluster

_GROUPS = {"Pod": "", "Job": "batch"}
_OPERATORS = {
    "In": "{key} in ({values})",
    "NotIn": "{key} notin ({values})",
    "Exists": "{key}",
    "DoesNotExist": "!{key}",
}


class Workload:
    def __init__(self, cluster: Cluster, kind: str, name: str, namespace: str) -> None:
        self._cluster = cluster
        self.kind, self.name, self.namespace = kind, name, namespace
        self._body = self._get()
        self.nodes: set[str] | None = set()
        """Where its pods have been seen. None for a user who may not list them."""

    def __str__(self) -> str:
        return f"{self.kind.lower()}/{self.name} in {self.namespace}"

    @property
    def selector(self) -> Body | None:
        """A policy can't name a pod: it selects by the pod's labels, and the fetch by its name."""
        if self.kind != "Pod":
            return dict(self._body["spec"]["selector"])
        labels = sorted((self._body["metadata"].get("labels") or {}).items())
        return {"matchLabels": dict(labels[:MAX_SELECTOR_TERMS])} if labels else None

    @property
    def label(self) -> str | None:
        """As its samples carry it, to keep out other pods that the selector matches.

        The selector of a Job or ReplicaSet is its own, and its samples may name its owner.
        """
        return None if self.kind in ("Pod", "Job", "ReplicaSet") else f"{self.kind}/{self.name}"

    def check_has_targets(self, container: str | None) -> None:
        pods = self.find_pods()
        if pods is None:
            return
        live = [pod for pod in pods if _is_live(pod)]
        if not live:
            phases = some_names(pod.get("status", {}).get("phase", "Pending") for pod in pods)
            why = f"no pod of it is running (only {phases})" if pods else "it has no pods"
            raise FleetprofError(f"zero targets: nothing to profile in {self}, since {why}")
        # Those of the pods, not of the template: a sidecar may have been injected.
        groups = ("containers", "initContainers", "ephemeralContainers")
        names = {
            each["name"] for pod in live for key in groups for each in pod["spec"].get(key, ())
        }
        if container and container not in names:
            raise BadInputError(
                f"{self} has no container {show(container)}. It has: {some_names(names)}"
            )

    def find_pods(self) -> list[Body] | None:
        """Adds to `nodes`."""
        pods = [self._body]
        if self.nodes is None:
            return None
        if self.kind != "Pod":
            access = Access("list", "pods", self.namespace, "")
            try:
                # From the server's cache, which is fresh enough and costs etcd nothing.
                found = self._cluster.call(access, labelSelector=self._query, resourceVersion="0")
            except ApiError as error:
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
                self.nodes = None
                return None
            pods = found["items"] or []
        self.nodes.update(pod["spec"]["nodeName"] for pod in pods if _is_live(pod))
        return pods

    def has_ended(self) -> bool:
        """Of a pod. One whose container is between two runs has not."""
        try:
            pod = self._cluster.call(Access("get", "pods", self.namespace, "", self.name))
        except ApiError as error:
            return error.status == HTTPStatus.NOT_FOUND
        return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")

    @property
    def _query(self) -> str:
        selector = self.selector or {}
        terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
        for each in selector.get("matchExpressions", ()):
            values = ",".join(each.get("values", ()))
            terms.append(_OPERATORS[each["operator"]].format(key=each["key"], values=values))
        return ",".join(terms)

    def _get(self) -> Body:
        plural, group = f"{self.kind.lower()}s", _GROUPS.get(self.kind, "apps")
        access = Access("get", plural, self.namespace, group, self.name)
        try:
            return self._cluster.call(access)
        except ApiError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                raise ApiError(
                    f"you need permission to {access}. Kubernetes' ClusterRole view grants it",
                    error.status,
                ) from None
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        try:
            others = self._cluster.call(access._replace(verb="list", name=""), limit="500")["items"]
        except ApiError:
            others = []
        near = nearest(self.name, (each["metadata"]["name"] for each in others or ()))
        raise BadInputError(
            f"there is no {self.kind} {show(self.name)} in the namespace {self.namespace}. "
            + (f"Did you mean {near}?" if near else "Is that the namespace? -n names another.")
        )


def _is_live(pod: Body) -> bool:
    """A pod whose init container runs is Pending, and one that crashes in a loop is Running."""
    status = pod.get("status", {})
    initializing = (
        "running" in s.get("state", {}) for s in status.get("initContainerStatuses", ())
    )
    return bool(pod["spec"].get("nodeName")) and (
        status.get("phase") == "Running" or any(initializing)
    )
