"""Who gives way when the window is full: whoever holds the most.

A cluster policy holds for itself, and a namespace for all of its tenants' policies, so that more
policies gain a tenant nothing. Tenants together give way first while they hold over half.
"""

from collections import Counter
from collections.abc import Collection

from fleetprof_agent.store.policy_folder import PolicyFolder


def next_to_give_way(shelves: Collection[PolicyFolder]) -> PolicyFolder:
    tenants = [each for each in shelves if each.namespace]
    if 2 * sum(each.used_bytes for each in tenants) > sum(each.used_bytes for each in shelves):
        shelves = tenants
    held: Counter[str] = Counter()
    for each in shelves:
        held[_holder(each)] += each.used_bytes
    largest = max(held, key=held.__getitem__)
    own = [each for each in shelves if _holder(each) == largest]
    return max(own, key=lambda each: each.used_bytes)


def _holder(shelf: PolicyFolder) -> str:
    return f"{shelf.namespace}/" if shelf.namespace else shelf.name
