"""Tells a filter that names nothing from one whose pods were idle, when a fetch comes back empty.

A name is right if a node has a sample or a recent pod with it, or the API server has it. Nodes tell
a tenant only of its own namespace, and the API server is asked with the user's own rights.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from http import HTTPStatus

from fleetprof.api.agent_pb2 import NameCheck
from fleetprof.api.name_checks import MAX_NEAREST, check_name, names_for, nearest_names
from fleetprof.api.reply import Answer, Event
from fleetprof.api.values import show
from fleetprof.api.workloads import workload_of
from fleetprof.coverage.shortfall import one_line
from fleetprof.errors import BadInputError
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body
from fleetprof.profiles.coverage import Coverage
from fleetprof.profiles.labels import Pod
from fleetprof.profiles.model import Profile
from fleetprof_client.fetch.query import Query
from fleetprof_client.kube.cluster import Access, Cluster

_MAX_SUGGESTED = 1000
_PAGE, _MAX_PAGES = 500, 4
_WORKLOAD_GROUPS = {
    **dict.fromkeys(("Deployment", "StatefulSet", "DaemonSet"), "apps"),
    **dict.fromkeys(("CronJob", "Job"), "batch"),
}
_CONTAINER_LISTS = ("containers", "initContainers", "ephemeralContainers")


class Spelling:
    def __init__(self, cluster: Cluster, query: Query, confined_to: str) -> None:
        self._cluster, self._query = cluster, query
        self._known = {"namespace"} if confined_to else set()
        self._suggested = defaultdict[str, set[str]](set)
        self._all_checked = True

    def noting(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Answer):
                # An older agent makes no checks. An answer that the operator made has no clock.
                self._all_checked &= bool(event.end.names or not event.end.clock_ns)
                self._note(event.end.names)
            yield event

    def check(self, profile: Profile) -> None:
        """Raises BadInputError for the first name that nothing knows, if the profile is empty.

        A partial one gets a note instead: the name's samples may be the very ones that it lacks.
        """
        if any(interval.counts for interval in profile.intervals):
            return
        for key, asked in self._query.filters.items():
            if key in self._known:
                continue
            names, may_list = self._in_cluster(key, asked)
            self._note([check_name(key, asked, names)])
            if key in self._known or not (may_list or self._all_checked):
                continue
            words = self._words(key, asked, may_list)
            if not profile.coverage.missing:
                raise BadInputError(
                    f"{words} For one that is gone, reach further back with --since."
                )
            profile.coverage += Coverage(notes=(words,))
            return

    def _note(self, checks: Iterable[NameCheck]) -> None:
        for check in checks:
            if check.filter not in self._query.filters:
                continue
            if check.known:
                self._known.add(check.filter)
            elif len(suggested := self._suggested[check.filter]) < _MAX_SUGGESTED:
                suggested.update(map(one_line, check.nearest[:MAX_NEAREST]))

    def _words(self, key: str, asked: str, may_list: bool) -> str:
        query, near = self._query, nearest_names(asked, self._suggested[key])
        what = f"no {key} {show(asked)}"
        if query.namespace and key != "namespace":
            what += f" in the namespace {query.namespace}"
        lead = f"there is {what}" if may_list else f"the nodes that answered run {what}"
        hint = f"Did you mean {' or '.join(near)}?" if near else "Check the name."
        return f"{lead}, and no node gave a sample of one {query.span}. {hint}"

    def _in_cluster(self, key: str, asked: str) -> tuple[set[str], bool]:
        """The API server's names, and whether the user may list all the kinds that have one."""
        names: set[str] = set()
        try:
            if key in ("namespace", "pod"):
                names.update(self._like(f"{key}s", "", asked))
            else:
                for each in self._list("pods", ""):
                    names |= names_for(key, _described(each))
            if key == "workload":
                for kind, group in _WORKLOAD_GROUPS.items():
                    found = self._like(f"{kind.lower()}s", group, asked.rpartition("/")[2])
                    names.update(f"{kind}/{each}" for each in found)
            elif key == "revision":
                for each in self._list("replicasets", "apps"):
                    names.add((each["metadata"].get("labels") or {}).get("pod-template-hash", ""))
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            return names, False
        return names - {""}, True

    def _like(self, plural: str, group: str, name: str) -> list[str]:
        """That very name if an object has it, or else the names in the first few pages."""
        escaped = re.sub(r"[\\,=]", r"\\\g<0>", name)
        found = list(
            map(_name, self._list(plural, group, fieldSelector=f"metadata.name={escaped}"))
        )
        return found or list(map(_name, self._list(plural, group)))

    def _list(self, plural: str, group: str, **query: str) -> Iterator[Body]:
        namespace = "" if plural == "namespaces" else self._query.namespace or ""
        access, query["limit"] = Access("list", plural, namespace, group), str(_PAGE)
        for _ in range(_MAX_PAGES):
            page = self._cluster.call(access, None, **query)
            yield from page["items"] or ()
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]


def _name(body: Body) -> str:
    return str(body["metadata"]["name"])


def _described(pod: Body) -> list[Pod]:
    workload = workload_of(pod["metadata"])
    containers = (each for key in _CONTAINER_LISTS for each in pod["spec"].get(key) or ())
    return [Pod("", "", each["name"], "", *workload) for each in containers]
