"""fleetprof works when installed as a user would, with the checkout out of reach."""

import json
import os
import shutil
import sys
import zipfile

import pytest

from tests.support import not_emulated
from tools import host

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as a new git repository, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in host.run(listing, cwd=host.CHECKOUT).stdout.split("\0"):
        if name and os.path.lexists(host.CHECKOUT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(host.CHECKOUT / name, copy / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    commit = [*identity, "commit", "--no-gpg-sign", "--no-verify", "--message=Copy"]
    for args in (["init"], ["add", "--all"], commit):
        host.run(["git", *args], cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the sdist, as a release is."""
    dist = tmp_path_factory.mktemp("dist")
    host.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", dist], cwd=repository)
    return next(dist.glob("*.whl"))


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    binary = tmp_path_factory.mktemp("workload") / "checkout"
    source = host.CHECKOUT / "tools" / "demo" / "checkout.c"
    host.run(["gcc", "-O0", "-fno-omit-frame-pointer", "-o", binary, source])
    return binary


@pytest.fixture(scope="module")
def constraints(tmp_path_factory):
    """The lock's versions. Its hashes would make pip want one for fleetprof as well."""
    lock = (host.CHECKOUT / "requirements-dev.lock").read_text()
    pins = [line.rstrip(" \\") for line in lock.splitlines() if line[:1].isalnum()]
    path = tmp_path_factory.mktemp("constraints") / "constraints.txt"
    path.write_text("\n".join(pins))
    return path


@pytest.mark.parametrize(
    ("folder", "package"),
    [("bpf", "fleetprof_agent"), ("crds", "fleetprof_client")],
    ids=["bpf", "crds"],
)
def test_the_wheel_carries_every_file_of(wheel, repository, folder, package):
    expected = {
        f"{package}/{path.relative_to(repository)}": path.read_bytes()
        for path in (repository / folder).rglob("*")
        if path.is_file() and path.suffix != ".md"
    }
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.startswith(f"{package}/{folder}/")]
        assert names
        assert {name: archive.read(name) for name in names} == expected


@pytest.mark.bpf
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
@not_emulated.TOO_LONG
def test_record_works_in_a_clean_environment(
    source, wheel, repository, workload, constraints, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    venv = tmp_path / "venv"
    host.run([sys.executable, "-m", "venv", "--without-pip", venv])
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python"]
    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    host.run([*pip, "install", "--no-compile", "-c", constraints, requirement], timeout_s=500)
    fleetprof = venv / "bin" / "fleetprof"

    host.run([fleetprof, "record", "--duration", "2s", "--out", "out", "--", workload])

    (profile,) = (tmp_path / "out").glob("*.oncpu.pb.gz")
    name = profile.name.removesuffix(".oncpu.pb.gz")
    status = json.loads(profile.with_name(f"{name}.status.json").read_text())
    assert status["samples"]["recorded"] > 0
    folded = host.run([fleetprof, "report", "--format", "folded", profile]).stdout
    assert ";main;call_middleware;" in folded
    assert ";handle_checkout;price_basket" in folded
    for command in ("operator", "agent", "validate", "doctor"):
        assert "Usage:" in host.run([fleetprof, command, "--help"]).stdout
