import contextlib

import pytest

from tests.support.faulty_api import write_kubeconfig
from tests.support.manual import block
from tests.support.scripted_agent import ScriptedAgent, obedient
from tools.localcluster.cluster import API_SERVER_URL


@pytest.fixture(scope="session")
def least_privilege(cluster, tmp_path_factory):
    """A kubeconfig with no more than the role that the manual gives."""
    role = block("install.md", "yaml", "profilingnodes")
    cluster.kubectl("apply", "-f", "-", input=role)
    cluster.kubectl("create", "serviceaccount", "documented")
    binding = ("--clusterrole=fleetprof-operator", "--serviceaccount=default:documented")
    cluster.kubectl("create", "clusterrolebinding", "documented", *binding)
    token = cluster.kubectl("create", "token", "documented").stdout.strip()
    path = tmp_path_factory.mktemp("operator") / "kubeconfig"
    return write_kubeconfig(path, API_SERVER_URL, token, cluster.folder / "pki" / "ca.crt")


@pytest.fixture
def connect():
    """Starts scripted agents that end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda operator, node, script=obedient: stack.enter_context(
            ScriptedAgent(operator.target, node, script)
        )
