"""The agent's children under a real memory cgroup, set as a kubelet sets a container's."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.controllers import cgroup_under, set_first

pytestmark = pytest.mark.bpf  # So that it also runs on stock kernels, which have cgroup v2.

PRELUDE = """
import json, pathlib, sys
from tests.support.preparing import LARGE, Asker
agent = b"\\1" * (64 << 20)
def told(asker):
    name, outcome = asker.next_done()
    return name, outcome.problem or outcome.content.decode()
"""


@pytest.fixture
def in_container(tmp_path, pytestconfig):
    def in_container(limit_mb, script, *wrapper):
        with cgroup_under("memory") as cgroup:
            set_first(
                cgroup, dict.fromkeys(("memory.max", "memory.limit_in_bytes"), limit_mb << 20)
            )
            set_first(cgroup, {"memory.swap.max": 0, "memory.swappiness": 0})
            if is_v2 := (cgroup / "memory.oom.group").exists():
                (cgroup / "memory.oom.group").write_text("1")
            join = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"]
            result = subprocess.run(
                [*join, *wrapper, sys.executable, "-c", PRELUDE + script, tmp_path],
                env=os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)},
                capture_output=True,
                text=True,
                check=False,
            )
            events = (cgroup / ("memory.events" if is_v2 else "memory.oom_control")).read_text()
        assert re.findall(r"oom_kill (\d+)", events) == ["0"]
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return in_container


@pytest.mark.parametrize("wrapper", [(), ("unshare", "--cgroup")], ids=["host", "namespace"])
def test_a_job_that_needs_more_than_the_limit_leaves_fails_alone_and_says_why(
    in_container, wrapper
):
    script = """
with Asker(pathlib.Path(sys.argv[1])) as asker:
    asker.ask("greedy", "touch", 300, "hog", LARGE)
    first = told(asker)
    asker.ask("modest", "touch", 50, "hog", LARGE)
    print(json.dumps(dict([first, told(asker)])))
"""
    assert in_container(320, script, *wrapper) == {
        "greedy": "the agent's memory limit of 320Mi leaves too little",
        "modest": "50",
    }


def test_jobs_that_fit_only_one_at_a_time_all_succeed(in_container):
    script = """
with Asker(pathlib.Path(sys.argv[1])) as asker:
    for namespace in ("hog", "victim", "third"):
        asker.ask(namespace, "touch", 130, namespace, LARGE)
    print(json.dumps(dict(told(asker) for _ in range(3))))
"""
    assert in_container(320, script) == dict.fromkeys(("hog", "victim", "third"), "130")


def test_a_paused_job_gives_way_to_another_child_and_is_done_afterwards(in_container):
    script = """
import subprocess, time
from fleetprof_agent.system import child_memory
from fleetprof_agent.system.pacing import Pace
from fleetprof_agent.worker.scheduler import Delay

class UntilFull(Pace):
    is_lifted = False
    def next_start(self, policies=(), reserve_s=0):
        is_full = child_memory._limit_and_usage()[1] > 210 << 20
        return float("inf") if is_full and not self.is_lifted else 0

pace = UntilFull()
with Asker(pathlib.Path(sys.argv[1]), pace) as asker:
    asker.ask("paused", "touch", 140, "hog", LARGE)
    while asker.scheduler.delay_of("hog") is Delay.NONE:
        time.sleep(0.05)
    with child_memory.reserve(320 << 20, 140 << 20, patience_s=200) as grant:
        pace.is_lifted = True
        subprocess.run([sys.executable, "-c", "b'1' * (130 << 20)"], check=True)
    print(json.dumps(dict([told(asker)])))
"""
    assert in_container(320, script) == {"paused": "140"}
