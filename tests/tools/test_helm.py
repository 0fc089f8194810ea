"""Where Helm comes from. A folder with the release site's layout stands in for that site."""

import hashlib
import sys
import tarfile

import pytest

from fleetprof.errors import FleetprofError
from tools import releases
from tools.helm import VERSIONS, find_helm

PLATFORM = f"{sys.platform}-{releases.go_architecture()}"


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """The release of Helm 4, on a machine that has Helm 3 and no conda."""
    (tmp_path / "helm").write_text("#!/bin/sh\necho v3.1.0+g123\n")
    (tmp_path / "helm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "four").write_text("the release")
    path = tmp_path / f"helm-v{VERSIONS[4]}-{PLATFORM}.tar.gz"
    with tarfile.open(path, "w:gz") as tar:
        tar.add(tmp_path / "four", f"{PLATFORM}/helm")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    (tmp_path / f"{path.name}.sha256sum").write_text(f"{digest}  {path.name}\n")
    return path


def test_the_one_on_path_serves_only_its_own_major_version(archive, tmp_path):
    assert find_helm(3, tmp_path.as_uri()) == tmp_path / "helm"
    fetched = find_helm(4, tmp_path.as_uri())
    assert fetched.read_text() == "the release"
    archive.unlink()
    assert find_helm(4, tmp_path.as_uri()) == fetched


def test_a_changed_archive_is_refused(archive, tmp_path):
    archive.write_bytes(archive.read_bytes() + b"\0")
    with pytest.raises(FleetprofError, match=r"(?s)neither micromamba.*not match the checksum"):
        find_helm(4, tmp_path.as_uri())
