"""`make kind-up`'s steps. Scripts stand in for kind, the engines and Helm, and log their calls."""

import subprocess
import sys

import pytest

from tools import host

HELM = "echo v3.19.0"
ENGINE = '[ "$1" != image ] || echo sha256:0123456789abcdef arm64'


@pytest.fixture
def run(tmp_path):
    def run(command, **scripts):
        log = tmp_path / "calls"
        log.touch()
        for name, script in scripts.items():
            (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >>{log}\n{script}\n')
            (tmp_path / name).chmod(0o755)
        result = subprocess.run(
            [sys.executable, "-m", "tools.kind", command],
            cwd=host.CHECKOUT,
            env={"PATH": str(tmp_path)},
            capture_output=True,
            text=True,
            check=False,
        )
        assert "Traceback" not in result.stderr
        return result, log.read_text().splitlines()

    return run


@pytest.mark.parametrize("command", ["up", "down"])
def test_without_kind_it_names_the_alternative(run, command):
    result, _ = run(command, docker=ENGINE)
    assert result.returncode == 1
    assert "kind is not installed" in result.stderr
    assert "make cluster-up" in result.stderr


def test_without_a_running_engine_it_says_what_is_wrong_with_each(run):
    result, calls = run("up", kind="", docker="echo no daemon >&2; exit 1")
    assert (result.returncode, calls) == (1, ["docker info"])
    assert "`docker info` failed: no daemon\n  podman is not installed" in result.stderr


def test_it_installs_the_image_that_it_loaded_into_its_own_cluster(run):
    kind = '[ "$KIND_EXPERIMENTAL_PROVIDER" = podman ]'
    result, calls = run("up", kind=kind, podman=ENGINE, helm=HELM)
    assert result.returncode == 0, result.stderr
    steps = [" ".join(call.split()[:2]) for call in calls]
    wanted = ["kind create", "podman build", "podman save", "kind load", "helm upgrade"]
    assert [step for step in steps if step in wanted] == wanted
    assert calls[steps.index("podman save")].endswith(" localhost/fleetprof:kind-0123456789ab")
    options = {"--set=image.tag=kind-0123456789ab", "--kube-context=kind-fleetprof"}
    options.add("--set=image.architectures={arm64}")
    assert options <= set(calls[-1].split())


def test_an_existing_cluster_is_kept_and_a_failed_build_installs_nothing(run):
    result, calls = run("up", kind="echo fleetprof", docker='[ "$1" != build ]', helm=HELM)
    assert (result.returncode, calls[-1].split()[:2]) == (1, ["docker", "build"])
    assert not [call for call in calls if call.startswith("kind create")]
