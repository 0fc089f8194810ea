import pytest

from tests.support.pod_node import PodNode


@pytest.fixture
def node(cluster, tmp_path):
    with PodNode(cluster, tmp_path) as made:
        yield made
