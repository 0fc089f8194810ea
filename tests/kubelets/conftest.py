"""One cluster for the folder. Each test leaves the release running, so any order will do."""

import pytest

from tests.support.shop import Shop
from tools.images.containerfile import build_image
from tools.localcluster.kubelets import KubeletCluster


@pytest.fixture(scope="package")
def installed():
    image = build_image()
    with KubeletCluster.temporary() as cluster:
        shop = Shop(cluster, image)
        shop.open()
        yield shop


@pytest.fixture
def shop(installed, request):
    failures = request.session.testsfailed
    yield installed
    if request.session.testsfailed > failures:
        print(installed.describe())
