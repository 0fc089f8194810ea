"""Renders the chart with the real Helm."""

import functools
import json

import pytest
import yaml

from fleetprof.errors import FleetprofError
from tools import host
from tools.helm import find_helm

CHART = host.CHECKOUT / "charts" / "fleetprof"
MONITORING = {part: {"enabled": True} for part in ("podMonitor", "prometheusRule", "dashboard")}
EVERYTHING = MONITORING | {"networkPolicy": {"enabled": True}}


@functools.cache
def helm(major=3):
    try:
        return find_helm(major)
    except FleetprofError as error:
        pytest.skip(str(error))


def template(values=None, release="fleetprof", namespace="profiling", major=3, kubernetes="1.30.0"):
    options = [f"--namespace={namespace}", f"--kube-version={kubernetes}", "--values=-"]
    argv = [helm(major), "template", release, CHART, *options]
    return host.run(argv, input=json.dumps(values or {}), check=False)


def documents(text):
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return [document for document in yaml.load_all(text, loader) if document]


def render(values=None, **options):
    """The objects, by "Kind/name"."""
    run = template(values, **options)
    assert (run.returncode, run.stderr) == (0, "")
    found = documents(run.stdout)
    objects = {f"{each['kind']}/{each['metadata']['name']}": each for each in found}
    assert len(objects) == len(found)
    return objects


def pod(objects, component):
    kind = {"operator": "Deployment", "agent": "DaemonSet"}[component]
    [workload] = [each for each in objects.values() if each["kind"] == kind]
    return workload["spec"]["template"]


def container(objects, component):
    [only] = pod(objects, component)["spec"]["containers"]
    return only
