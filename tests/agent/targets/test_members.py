"""Which processes a target has, on real cgroups."""

import pytest

from fleetprof_agent.targets.members import members_of
from fleetprof_agent.targets.resolver import Resolved

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


def test_only_processes_that_may_be_sampled_are_looked_at(workloads):
    names = ("shop", "secret", "vault", "other")
    pids = {name: workloads.hold(name, "true").pid for name in names}
    ids = {name: frozenset([workloads.tree.id_of(workloads.path(name))]) for name in names}
    root = frozenset([workloads.tree.id_of(workloads.root)])

    def members(**targets):
        found = {pid for pid, _ in members_of(Resolved(**targets), workloads.tree, workloads.root)}
        return {name for name, pid in pids.items() if pid in found}

    assert members(cgroups=ids["shop"], processes={(pids["other"], 0)}) == {"shop", "other"}
    assert members(pods={ids["shop"], ids["vault"]}, held=ids["vault"]) == {"shop"}
    assert members(everything=True, excluded=ids["secret"]) == {"shop", "vault", "other"}
    assert members(everything=True, held=root, released=ids["other"]) == {"other"}
