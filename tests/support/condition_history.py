"""Every status that a policy has during a `with` block, from a watch on the API server."""

import contextlib

from tests.support.policies import conditions
from tests.support.waiting import wait_for

STEADY = {
    "Ready": ["True/Profiling"],
    "Reconciling": ["False/Profiling"],
    "Stalled": ["False/Profiling"],
    "OverBudget": ["False/WithinBudget"],
    "SamplesDropped": ["False/WithinBudget"],
    "Throttled": ["False/NotThrottled"],
}


class ConditionHistory:
    def __init__(self, cluster, policy):
        self._cluster, self._policy = cluster, policy
        self._seen = []
        self._stack = contextlib.ExitStack()

    def __enter__(self):
        only = f"metadata.name={self._policy}"
        self._stack.enter_context(
            self._cluster.api.watching("pp", self._seen.append, fieldSelector=only)
        )
        wait_for(lambda: self._seen, 60, "the watch to start")
        return self

    def __exit__(self, failure, *_):
        with self._stack:
            if not failure:
                # A watch that had died would otherwise pass for one that saw nothing wrong.
                last = _version(self._cluster.get("pp", self._policy))
                wait_for(lambda: _version(self._seen[-1]) >= last, 60, "the watch to catch up")

    def values(self, condition):
        """The condition's values in order, each as "True/Reason", without repeats."""
        values = []
        for policy in self._seen:
            found = conditions(policy["status"])[condition]
            if values[-1:] != [value := f"{found['status']}/{found['reason']}"]:
                values.append(value)
        return values


def _version(policy):
    return int(policy["metadata"]["resourceVersion"])


def assert_nothing_changed(history):
    assert {condition: history.values(condition) for condition in STEADY} == STEADY


def assert_only_measurements_lapsed(history):
    """While an agent is replaced its node is unmeasured, and the status must say no worse."""
    assert {value.partition("/")[0] for value in history.values("Ready")} == {"True"}
    for condition in ("Reconciling", "Stalled", "OverBudget", "SamplesDropped", "Throttled"):
        values = history.values(condition)
        assert not [value for value in values if value.startswith("True")], (condition, values)
        assert values[-1:] == STEADY[condition]
