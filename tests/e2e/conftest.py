import pytest

from tests.support.agent import NODE, Agent
from tests.support.operator import Operator


@pytest.fixture
def operator(empty):
    empty.add_node(NODE, {"pool": "web"})
    with Operator(empty, "--grace=3s") as running:
        yield running


@pytest.fixture
def agent(cluster, operator, workloads, tmp_path):
    with Agent(cluster, NODE, workloads.root, tmp_path / "state") as running:
        yield running
