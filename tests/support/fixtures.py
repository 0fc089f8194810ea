"""Fixtures that tests in several folders share."""

import pytest

from tests.support.engine import LiveEngine
from tests.support.workloads import Workloads


@pytest.fixture
def root():
    """Gives the marker `root` to each test that uses it, by way of another fixture too."""


@pytest.fixture
def workloads(root):
    with Workloads() as made:
        yield made


@pytest.fixture
def engine(workloads):
    """An engine that can sample nothing outside the test's own cgroup."""
    with LiveEngine(workloads.root) as running:
        yield running


@pytest.fixture
def empty(cluster):
    """The cluster, without policies or nodes before and after the test."""
    cluster.reset()
    yield cluster
    cluster.reset()
