"""Applying policies to a local cluster, and waiting on what the operator makes of them."""

import json

from tests.support.waiting import wait_for


def manifest(name, spec):
    return {
        "apiVersion": "fleetprof.dev/v1alpha1",
        "kind": "ProfilingPolicy",
        "metadata": {"name": name},
        "spec": spec,
    }


def apply_policy(cluster, name, **spec):
    """Apply a policy for the cgroup /app with one-second intervals; return the stored object."""
    defaults = {"target": {"cgroups": ["/app"]}, "collection": {"interval": "1s"}}
    body = manifest(name, defaults | spec)
    arguments = ("apply", "--server-side", "-f", "-", "-o", "json")
    return json.loads(cluster.kubectl(*arguments, input=json.dumps(body)).stdout)


def conditions(holder):
    return {condition["type"]: condition for condition in holder.get("conditions", [])}


def wait_for_status(cluster, name, check=lambda status: True, **verdicts):
    """Wait for the current generation's status to pass `check` and to show `verdicts`.

    A verdict is written `Ready="True"` or `Ready="False/AgentMissing"`.
    """
    last = {}

    def reached():
        policy = cluster.get("pp", name)
        status = last["status"] = policy["status"]
        found = {t: f"{c['status']}/{c['reason']}/" for t, c in conditions(status).items()}
        return (
            status["observedGeneration"] == policy["metadata"]["generation"]
            and all(found.get(t, "").startswith(f"{v}/") for t, v in verdicts.items())
            and check(status)
        )

    try:
        wait_for(reached, timeout_s=60, what=f"{name} to reach {verdicts}")
    except TimeoutError as error:
        error.add_note(json.dumps(last, indent=1))
        raise
    return last["status"]


def events(cluster, name):
    """The policy's Events as (type, reason), oldest first."""
    items = cluster.api.items("events", "default", fieldSelector=f"involvedObject.name={name}")
    items.sort(key=lambda item: int(item["metadata"]["resourceVersion"]))
    return [(item["type"], item["reason"]) for item in items]


def profiling_node(cluster, name):
    """The ProfilingNode, or None until it has a status."""
    body = cluster.api.find("pn", name) or {}
    return body if body.get("status", {}).get("measuredAt") else None
