"""The node's pods as the engine sees them: which can be targeted, and whether to trust that."""

from fleetprof.api.reasons import FailureReason
from fleetprof_agent.system.cgroups import CgroupTree
from fleetprof_agent.system.problems import Problem, ProblemError
from fleetprof_agent.targets.listings import Folder, Listings
from fleetprof_agent.targets.pods.feed import PodFeed, Pods
from fleetprof_agent.targets.pods.inventory import PodInventory, take_inventory
from fleetprof_agent.targets.pods.layout import roots_by_depth
from fleetprof_agent.targets.pods.names import PodNames

NO_API = Problem(
    FailureReason.NO_KUBERNETES_API,
    "Pods can be neither targeted nor excluded without the Kubernetes API. Run the agent in a pod "
    "whose ServiceAccount may list and watch pods, as the Helm chart does; or name cgroups.",
)
_REMEDY = "Check that the agent can reach the API server, and may list and watch pods."


class NotYetListedError(Exception):
    """The API server has neither answered nor failed since the agent started."""


class PodDirectory:
    """For the engine's thread, but for `names.pod_of`."""

    def __init__(self, feed: PodFeed | None, tree: CgroupTree | None, root: str) -> None:
        self._feed, self._tree, self._root = feed, tree, root
        self._inventory: PodInventory | None = None
        self._basis: object = None
        self._folders: frozenset[Folder] = frozenset()
        self._has_seen_a_container = False
        self.names = PodNames()

    @property
    def known(self) -> Pods:
        return self._feed.pods if self._feed else Pods()

    @property
    def were_listed(self) -> bool:
        return self.known.were_listed

    @property
    def digest(self) -> bytes | None:
        """As in a report. None while a pod could be missing from it."""
        return self._feed.recent.digest() if self._feed and self._feed.pods.are_current else None

    @property
    def last_inventory(self) -> PodInventory | None:
        return self._inventory

    @property
    def parents(self) -> frozenset[int]:
        """The cgroups whose children are pods."""
        roots = self._inventory.roots if self._inventory else ()
        return frozenset(parent for root in roots for parent in root.parents)

    @property
    def problems(self) -> list[Problem]:
        pods = self.known
        return [_not_followed(pods)] if pods.failure else []

    def refresh(self, listings: Listings) -> None:
        """The inventory stays the same object while no pod and no cgroup of one changes."""
        if self._feed is None or self._tree is None:
            return
        top_id = self._tree.id_of(self._root)
        pods, basis = self._feed.pods, (top_id, listings.revision)
        if self._inventory and self._inventory.pods is pods and basis == self._basis:
            listings.keep(self._folders)
            return
        roots = roots_by_depth(listings, Folder(self._root, top_id)) if top_id else ()
        self._inventory = take_inventory(pods, roots, self._inventory)
        self._basis, self._folders = basis, listings.used
        self.names.update(self._inventory)
        if pods.are_current:
            self._feed.recent.note_cgroups(self._inventory.without_own_record())
        self._has_seen_a_container = self._has_seen_a_container or any(
            record.containers.keys() & cgroup.containers
            for record, cgroup in self._inventory.local_pods
        )

    def inventory(self, reaches_beyond_pods: bool) -> PodInventory:
        """Raises ProblemError where a pod could be missed, or be taken for a host process.

        `reaches_beyond_pods`: the policy samples whatever it does not hold back.
        """
        inventory = self._inventory
        if inventory is None:
            raise ProblemError(*NO_API)
        pods = inventory.pods
        if not pods.were_listed:
            if not pods.failure:
                raise NotYetListedError
            # Processes in a root show that the runtime puts containers there, so all of them can
            # be held back while the rest of the node is sampled.
            if not (reaches_beyond_pods and self._is_populated(inventory)):
                raise ProblemError(*_not_followed(pods))
        elif any(record.is_running for record in pods.by_uid.values()):
            if not (self._has_seen_a_container and inventory.roots):
                raise self._unrecognised("The containers that run on this node are in no cgroup")
        elif reaches_beyond_pods and not inventory.roots:
            raise self._unrecognised("No pod could be held back, since there is no cgroup yet")
        return inventory

    def _is_populated(self, inventory: PodInventory) -> bool:
        tree = self._tree
        return any(tree and tree.is_populated(root.folder.path) for root in inventory.roots)

    def _unrecognised(self, what: str) -> ProblemError:
        return ProblemError(
            FailureReason.POD_CGROUPS_NOT_FOUND,
            f"{what} of a kubelet's shape (kubepods or kubepods.slice) under {self._root}. Check "
            "the agent's --cgroup-root, that the node's cgroup v2 hierarchy is mounted into it, "
            "and that the kubelet and the runtime use the same cgroup driver.",
        )


def _not_followed(pods: Pods) -> Problem:
    effect = (
        "Pods are sampled as they were last known, and new ones are not identified"
        if pods.were_listed
        else "No pod is identified"
    )
    return Problem(FailureReason.PODS_NOT_FOLLOWED, f"{effect}: {pods.failure}. {_REMEDY}")
