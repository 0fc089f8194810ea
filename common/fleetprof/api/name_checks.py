"""Whether the names in a fetch's filters are known, and which known ones are nearest."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches

from fleetprof.api.agent_pb2 import NameCheck
from fleetprof.profiles.labels import Pod

FILTERS = ("namespace", "workload", "revision", "pod", "container")
MAX_NEAREST = 3


def check_names(filters: Mapping[str, str], pods: Collection[Pod]) -> list[NameCheck]:
    """Each name by itself, but within the namespace that is asked for."""
    inside = [pod for pod in pods if filters.get("namespace", pod.namespace) == pod.namespace]
    return [
        check_name(key, asked, names_for(key, pods if key == "namespace" else inside))
        for key, asked in filters.items()
    ]


def check_name(key: str, asked: str, names: Collection[str]) -> NameCheck:
    if any(is_named(asked, name) for name in names):
        return NameCheck(filter=key, known=True)
    return NameCheck(filter=key, nearest=nearest_names(asked, names))


def is_named(asked: str, name: str) -> bool:
    """A workload is NAME or KIND/NAME, with the kind in any case."""
    (kind, _, bare), (its_kind, _, its_name) = asked.rpartition("/"), name.rpartition("/")
    return bare == its_name != "" and kind.lower() in ("", its_kind.lower())


def names_for(key: str, pods: Iterable[Pod]) -> set[str]:
    if key == "workload":
        return {f"{pod.workload_kind}/{pod.workload}" for pod in pods if pod.workload}
    return {getattr(pod, "name" if key == "pod" else key) for pod in pods} - {""}


def nearest_names(asked: str, names: Iterable[str]) -> list[str]:
    """Slips of the pen, and names that go on from it, as a pod's does from its workload's."""
    word = asked.rpartition("/")[2][:100].lower()
    by_bare = {name.rpartition("/")[2].lower(): name for name in sorted(names)}
    close = get_close_matches(word, by_bare, n=MAX_NEAREST, cutoff=0.6)
    # In a short word, two swapped letters already fall below the cutoff.
    alike = [each for each in by_bare if each.startswith(word) or sorted(each) == sorted(word)]
    return [by_bare[each] for each in dict.fromkeys(close + alike)][:MAX_NEAREST]
