import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.leftovers import processes_marked
from tools import host

pytestmark = [pytest.mark.bpf, pytest.mark.cluster]


@pytest.fixture
def no_nat(tmp_path_factory, monkeypatch):
    """A machine that can't run kubelets, played by a script."""
    script = tmp_path_factory.mktemp("path") / "iptables"
    script.write_text("#!/bin/sh\necho 'this kernel has no NAT' >&2; exit 1\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}:{os.environ['PATH']}")


def start(argv, tmp_path):
    return subprocess.Popen(
        argv,
        cwd=host.CHECKOUT,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def assert_nothing_is_left(tmp_path):
    assert processes_marked("TMPDIR", tmp_path) == {}
    assert list(tmp_path.iterdir()) == []


def assert_the_cgroup_is_gone(output):
    cgroup = re.search(r"fleetprof-demo-\d+", output)[0]
    assert not (host.cgroup2_mount() / cgroup).exists()


def run_demo(tmp_path):
    """Its output, which has both verdicts and the hottest functions."""
    with start(["make", "demo"], tmp_path) as demo:
        output = demo.stdout.read()
    assert demo.returncode == 0, output

    table = output.partition("$ kubectl get profilingpolicies\n")[2].splitlines()[:3]
    header, cheap, costly = (line.split() for line in table)
    cheap, costly = (dict(zip(header, row, strict=True)) for row in (cheap, costly))
    assert (cheap["HZ"], cheap["READY"], cheap["OVERBUDGET"]) == ("19", "True", "False")
    assert (costly["HZ"], costly["READY"], costly["OVERBUDGET"]) == ("1999", "True", "True")
    assert "frequencyHz" in output.partition("fast-and-deep: OverBudget=True")[2]
    hottest = output.partition("$ fleetprof fetch")[2]
    assert hottest.index("price_basket") < hottest.index("sign_payment")
    page = Path(re.search(r"Its flame graph: (.+)", output)[1])
    assert '["price_basket","native"' in page.read_text()
    assert_nothing_is_left(tmp_path)
    return output


@pytest.mark.slow
@pytest.mark.kubelets
@pytest.mark.timeout(1200)
def test_the_demo_profiles_a_deployment_on_two_kubelets(tmp_path):
    output = run_demo(tmp_path)
    assert re.search(r"(?m)^always-on +19 +2 +2 ", output)
    assert "app=search" in output
    assert "2 pods on 2 nodes" in output.partition("$ fleetprof profile deploy/checkout")[2]
    assert "rank_results" not in output


def test_without_kubelets_the_demo_says_why_and_profiles_this_host(tmp_path, no_nat):
    output = run_demo(tmp_path)
    assert re.search(r"can't run kubelets: .+", output)
    assert_the_cgroup_is_gone(output)


@pytest.mark.shares
def test_ctrl_c_leaves_nothing(tmp_path, no_nat):
    output = ""
    with start([sys.executable, "-m", "tools.demo"], tmp_path) as demo:
        for line in demo.stdout:
            output += line
            if "Waiting for the agent" in line:
                os.killpg(demo.pid, signal.SIGINT)
    assert demo.returncode == 128 + signal.SIGINT, output
    assert "Traceback" not in output
    assert_nothing_is_left(tmp_path)
    assert_the_cgroup_is_gone(output)
