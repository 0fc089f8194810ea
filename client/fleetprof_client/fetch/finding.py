"""Which policy a name means, when it may have been deleted, or be one that the user can't list."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from http import HTTPStatus

from fleetprof.api.names import POD_POLICY_KIND, POD_POLICY_PLURAL, POLICY_KIND, POLICY_PLURAL
from fleetprof.api.reply import Absence, Answer, Event, Plan
from fleetprof.api.spec_model import nearest
from fleetprof.api.values import show
from fleetprof.base.escaping import printable
from fleetprof.errors import BadInputError
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body
from fleetprof.profiles.coverage import some_names
from fleetprof.profiles.kinds import DEFAULT_KIND, ProfileKind
from fleetprof.profiles.model import Profile
from fleetprof_client.fetch.client import Client
from fleetprof_client.fetch.gathering import gather
from fleetprof_client.fetch.query import Query
from fleetprof_client.fetch.spelling import Spelling
from fleetprof_client.kube.cluster import Access, Cluster
from fleetprof_client.policy_names import PolicyName, label_of, reference
from fleetprof_client.progress import Progress

_MAX_HELD = 1000
_MAX_LABEL = 317
_REVISION = "deployment.kubernetes.io/revision"
_MAX_REVISION_DIGITS = 5
"""A pod-template-hash may be all digits too, but is longer."""


def fetch_named(cluster: Cluster, name: PolicyName, query: Query, progress: Progress) -> Profile:
    client = Client(cluster, name.namespace)
    home = name.namespace or cluster.default_namespace()
    query = replace(query, namespace=name.namespace or client.confined_to or None)
    query = replace(query, revision=_revision(cluster, query, home))
    scopes = {None: ["", home], POLICY_KIND: [""], POD_POLICY_KIND: [home]}[name.kind]
    stored = {scope: _policies(cluster, scope) for scope in scopes}
    present = [scope for scope in scopes if name.name in (stored[scope] or ())]

    empty, held, spelling = [], set[str](), Spelling(cluster, query, client.confined_to)
    for scope in present[:1] or scopes:
        asked = replace(query, policy=label_of(scope, name.name))
        events = spelling.noting(_noting_policies(client.events(asked), asked.policy, held))
        profile = gather(events, asked, progress)
        if profile.intervals:
            spelling.check(profile)
            return profile
        _check_some_node_exists(profile, query)
        empty.append(profile)
    profile = empty[0]
    if present:
        _check_takes((stored[present[0]] or {})[name.name], query.kind, profile.policy)
        spelling.check(profile)
        return profile
    if outside_span := [each for each in empty if each.policy in held]:
        spelling.check(outside_span[0])
        return outside_span[0]
    listed = (label_of(scope, other) for scope in scopes for other in stored[scope] or ())
    known = {label.rpartition("/")[2]: label for label in sorted({*held, *listed}, reverse=True)}
    near = nearest(name.name, known)
    if profile.coverage.missing and not near:
        return profile  # It may be on just the nodes that are missing.
    words = f"no node has an {query.kind} profile of {show(name.name)} {query.span}"
    words += f" for {', '.join(query.narrowed)}" if query.narrowed else ""
    if None not in stored.values():
        words += ", and there is no such policy"
    hint = f"The nodes hold: {some_names(map(reference, held))}." if held else "Check the name."
    if client.confined_to:
        own = client.confined_to
        hint += f" A deleted ProfilingPolicy shows to you only where it has samples of {own}."
    hint = f"Did you mean {reference(known[near])}?" if near else hint
    raise BadInputError(f"{words}. {printable(hint)}")


def _check_some_node_exists(profile: Profile, query: Query) -> None:
    absent = profile.coverage.missing
    unknown = {each.node for each in absent if each.reason == Absence.UNKNOWN_NODE}
    if query.nodes and unknown.issuperset(query.nodes):
        raise BadInputError(
            f"--node: the cluster has no node {some_names(query.nodes)}, and remembers none that "
            "has left. `kubectl get nodes` lists them."
        )


def _noting_policies(events: Iterable[Event], asked: str, held: set[str]) -> Iterator[Event]:
    for event in events:
        if isinstance(event, Plan) and event.policy_exists:
            held.add(asked)
        elif isinstance(event, Answer) and len(held) < _MAX_HELD:
            held.update(label[:_MAX_LABEL] for label in event.end.policies[:_MAX_HELD])
        yield event


def _policies(cluster: Cluster, namespace: str) -> dict[str, Body] | None:
    """The specs by name. None for a user who may fetch, but not list."""
    pages = cluster.pages(POD_POLICY_PLURAL if namespace else POLICY_PLURAL, namespace)
    try:
        return {each["metadata"]["name"]: each["spec"] for page in pages for each in page.items}
    except ApiError as error:
        if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
        return None


def _check_takes(spec: Body, kind: ProfileKind, label: str) -> None:
    if kind not in (taken := spec.get("profiles") or [DEFAULT_KIND]):
        flags = " or ".join(each.type.flag for each in ProfileKind if each in taken)
        flag = f"Add {kind} to its spec.profiles" if kind.type.flag else f"Add {flags}"
        raise BadInputError(f"{reference(label)} takes no {kind} profiles. {flag}.")


def _revision(cluster: Cluster, query: Query, namespace: str) -> str | None:
    """Samples carry a Deployment's pod-template-hash, and `kubectl rollout history` its number."""
    number = query.revision
    if not (number and number.isdecimal() and len(number) <= _MAX_REVISION_DIGITS):
        return number
    kind, _, name = (query.workload or "").rpartition("/")
    if not name or kind not in ("", "Deployment"):
        raise BadInputError(
            f"--revision {number} needs --workload deploy/NAME. For another workload, give its "
            "pods' controller-revision-hash"
        )
    hashes: dict[str, str | None] = {}
    for each in cluster.call(Access("list", "replicasets", namespace, "apps"))["items"]:
        metadata = each["metadata"]
        owners = [(owner["kind"], owner["name"]) for owner in metadata.get("ownerReferences", ())]
        if ("Deployment", name) in owners and (notes := metadata.get("annotations")):
            # A rollback renumbers a ReplicaSet, and lists the numbers that it had.
            numbers = f"{notes.get(_REVISION, '')},{notes.get(f'{_REVISION}-history', '')}"
            template_hash = metadata.get("labels", {}).get("pod-template-hash")
            hashes |= dict.fromkeys(filter(str.isdecimal, numbers.split(",")), template_hash)
    if not hashes.get(number):
        known = ", ".join(sorted(hashes, key=int)) or "none"
        raise BadInputError(
            f"deploy/{name} in the namespace {namespace} has no revision {number}: it has {known}. "
            "For one that is gone, give its pod-template-hash"
        )
    return str(hashes[number])
