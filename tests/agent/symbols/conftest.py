import subprocess

import pytest

from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.support.waiting import wait_for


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
def symbolizer(binaries):
    symbolizer = Symbolizer(JobScheduler(binaries))
    yield symbolizer
    symbolizer.close()


@pytest.fixture
def frame_at(symbolizer):
    def frame_at(image, address):
        wait_for(symbolizer.prepare([(image, [], [address])]).advance, 120)
        (frame,) = symbolizer.name(image, [], [address], False, True)
        return frame

    return frame_at


@pytest.fixture
def why_unnamed(symbolizer):
    def why_unnamed(image, address):
        return symbolizer.why_unnamed(image.mapping_at(address).binary, "")

    return why_unnamed
