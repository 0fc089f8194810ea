"""A small real process whose mappings a test directs: tests/support/puppet.c."""

import shutil

import pytest

from fleetprof_agent.process.binaries import BinaryCache
from tests.support.puppet import Puppet, compile_puppet


@pytest.fixture(scope="session")
def built_puppet(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed; run `make setup`")
    return compile_puppet(tmp_path_factory.mktemp("puppet") / "app")


@pytest.fixture
def app(built_puppet, tmp_path):
    """A copy of its own, which the test may delete or change."""
    return shutil.copy(built_puppet, tmp_path / "app")


@pytest.fixture
def start():
    puppets = []

    def start(*argv):
        puppets.append(Puppet(argv))
        puppets[-1].ask("ready")
        return puppets[-1]

    yield start
    for puppet in puppets:
        puppet.end()


@pytest.fixture
def binaries():
    return BinaryCache()
