"""What the image is built from. tests/kubelets builds and runs it."""

import re
import tomllib

import pytest

from tools import host
from tools.images import containerfile


def pins(lock):
    text = (host.CHECKOUT / lock).read_text()
    return dict(re.findall(r"(?m)^([\w-]+)==(\S+)", text))


def test_the_images_lock_has_every_dependency_at_the_tested_version_and_no_tool():
    project = tomllib.loads((host.CHECKOUT / "pyproject.toml").read_text())["project"]
    needed = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    runtime = pins("requirements.lock")
    assert needed <= runtime.keys(), "run `make lock`"
    assert runtime.items() <= pins("requirements-dev.lock").items(), "run `make lock`"
    assert "pytest" not in runtime


@pytest.mark.parametrize(
    ("file", "rebuilds"),
    [
        ("bpf/collectors/oncpu.c", True),
        ("node_agent/fleetprof_agent/added.py", True),
        ("Containerfile", True),
        ("node_agent/fleetprof_agent/__pycache__/added.pyc", False),
        ("docs/added.md", False),
    ],
)
def test_the_tag_changes_with_what_the_build_reads(tmp_path, monkeypatch, file, rebuilds):
    checkout = tmp_path / "checkout"
    tag = containerfile.copy_context(checkout)
    monkeypatch.setattr(host, "CHECKOUT", checkout)
    (checkout / file).parent.mkdir(exist_ok=True)
    (checkout / file).write_text("changed")
    assert (containerfile.copy_context(tmp_path / "context") != tag) == rebuilds
    assert (tmp_path / "context" / file).exists() == rebuilds
