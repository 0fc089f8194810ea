import shutil
import subprocess

import pytest

from fleetprof_agent.process.mappings import BinaryCache
from fleetprof_agent.symbols.symbolizer import Symbolizer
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
def spawn():
    processes = []

    def spawn(*argv):
        processes.append(subprocess.Popen(argv, stdout=subprocess.PIPE))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def binaries():
    return BinaryCache()


@pytest.fixture
def symbolizer(binaries):
    symbolizer = Symbolizer(binaries)
    yield symbolizer
    symbolizer.close()


@pytest.fixture
def frame_at(symbolizer):
    def frame_at(image, address):
        assert symbolizer.prepare([(image, [], [address])]).wait(120)
        (frame,) = symbolizer.name(image, [], [address], False, True)
        return frame

    return frame_at


@pytest.fixture
def why_unnamed(symbolizer):
    def why_unnamed(image, address):
        return symbolizer.why_unnamed(image.mapping_at(address).binary, "")

    return why_unnamed
