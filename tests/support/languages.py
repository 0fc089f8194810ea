"""Samples the shops of tools/shops through the real engine, each in a container.

The three runs are the three ways in which a process meets a policy. Each counts from its first
sample, and lasts for so much of the workload's CPU time, however busy the machine is.
"""

import contextlib
import json
import signal
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import read_profile
from fleetprof_agent.worker.disk import DiskCache
from tests.support.capabilities import DEFAULTS, holding
from tests.support.cli import FLEETPROF
from tests.support.containers import APP, Container
from tests.support.engine import counts_of
from tests.support.policies import manifest
from tests.support.unwinding import SampledNode, unwinding
from tests.support.waiting import wait_for
from tests.support.workloads import Workloads
from tools import host
from tools.shops import commands
from tools.shops.builds import ALL, USUAL, Build
from tools.shops.load import Customer
from tools.shops.quality import is_complete, lacks_a_name, quality_of, where, worst

TIMEOUT_S = 150
HZ, CART_S = 499, 3
"""A round spans several ticks, which makes the standard error of a share about half a point."""
# The JVM takes longest to reach its last tier.
SERVICE_S = {"java": 9, "node": 5, "ruby": 4, "php": 4}
_STARTERS = ("sh", "setpriv", "env")
BUILDS = [pytest.param(b, id=str(b), marks=[] if b in USUAL else pytest.mark.slow) for b in ALL]


@dataclass
class Run:
    build: Build
    profile: Profile
    said: str
    """What fleetprof had to say of these stacks."""
    blocks: Counter = field(default_factory=Counter)
    """Off-CPU, of the cart that works and rests."""
    asleep: Counter = field(default_factory=Counter)
    """Off-CPU, of the cart that fell asleep before the policy came."""
    collections: int = 0
    stopped: int = 0
    """Walks that the kernel gave up, whatever their stacks look like once they are named."""

    def __post_init__(self):
        self.counts = where(counts_of(self.profile), lambda stack: stack.process not in _STARTERS)
        self.quality = quality_of(self.counts, self.build.kind)

    @property
    def complete(self):
        return min(self.quality.complete, 1 - self.stopped / self.quality.samples)

    def __str__(self):
        unnamed = worst(self.counts, lambda stack: lacks_a_name(stack, self.build.kind))
        incomplete = worst(self.counts, lambda stack: not is_complete(stack))
        parts = (
            f"{self.build}: {self.quality}",
            f"incomplete: {incomplete}",
            f"unnamed: {unnamed}",
        )
        return "\n".join([*parts, self.said])


def start_cart(container, build, is_edited=False, stripped=None, **settings):
    commands.write_cart(build, container.folder, is_edited)
    container.start(commands.cart_command(build, APP, **settings), stripped)
    wait_for(lambda: "ready" in container.output, TIMEOUT_S, f"{build} to warm up")


def let_work(container, seconds):
    goal_s = container.used_s + seconds
    wait_for(lambda: container.output and container.used_s > goal_s, TIMEOUT_S, "its CPU time")


def record_running_carts(build):
    """By `fleetprof record` with the chart's capabilities, of carts that are stripped and warm."""
    with contextlib.ExitStack() as exits:
        workloads = exits.enter_context(Workloads())
        busy, asleep = (Container(workloads, name, exits) for name in ("busy", "asleep"))
        start_cart(asleep, build, rest_ms=1000 * commands.FOR_EVER_S)
        start_cart(busy, build, stripped=build.machine, rest_ms=2)
        out = Path(exits.enter_context(tempfile.TemporaryDirectory()))
        log = out / "log"
        settings = {
            "target": {"cgroups": [busy.cgroup, asleep.cgroup]},
            "profiles": ["OnCPU", "OffCPU"],
            "sampling": {"frequencyHz": HZ},
            "budget": {"maxCPUTax": "100%", "maxTargetSlowdown": "100%"},
        }
        (out / "policy.json").write_text(json.dumps(manifest("profile", settings)))
        flags = [f"--file={out}/policy.json", f"--out={out}", "--max-node-tax=100%"]
        argv = [*holding(DEFAULTS), "--pdeathsig=KILL", *FLEETPROF, "record", *flags]
        recorder = subprocess.Popen(argv, stderr=exits.enter_context(log.open("w")))
        exits.callback(recorder.wait)
        exits.callback(recorder.kill)
        wait_for(lambda: "profiling" in log.read_text() or recorder.poll(), TIMEOUT_S, "record")
        let_work(busy, CART_S)
        recorder.send_signal(signal.SIGINT)
        assert recorder.wait(TIMEOUT_S) == 0, log.read_text()
        blocks, pids = counts_of(read_profile(out / "profile.offcpu.pb.gz")), busy.pids
        return Run(
            build,
            read_profile(out / "profile.oncpu.pb.gz"),
            log.read_text(),
            blocks=where(blocks, lambda stack: stack.pid in pids),
            asleep=where(blocks, lambda stack: stack.pid not in pids),
        )


@contextlib.contextmanager
def watched(interval="1s"):
    """An engine whose policy is in force, and the container in which nothing runs yet."""
    with SampledNode(disk_cache=DiskCache(host.cache_folder() / "tables")) as node:
        container = Container(node.workloads, "shop", node)
        policy = unwinding(hz=HZ, cgroups=[container.cgroup], collection={"interval": interval})
        node.engine.apply(shop=policy)
        yield node, container


def finish(node, container, build, **more):
    """The process goes first, so that its last samples are named without it."""
    container.kill()
    node.engine.stop()
    stops = node.sampled("shop").stops
    said = f"stops: {dict(stops)}, notices: {node.engine.notices('shop')}"
    return Run(build, node.engine.profiles["shop"], said, stopped=stops.total(), **more)


def sample_new_cart(build):
    """It starts after the policy, with one more comment, and has gone before its interval ends."""
    with watched(interval="5m") as (node, container):
        start_cart(container, build, is_edited=True)
        let_work(container, CART_S)
        return finish(node, container, build)


def sample_service(build):
    """It starts after the policy, and is under load from its first moment."""
    with watched() as (node, container):
        commands.write_service(build, container.folder, APP)
        container.start(commands.service_command(build, APP))
        customer = wait_for(
            lambda: Customer.once_ready(container.output, container.folder, APP), TIMEOUT_S
        )
        with contextlib.closing(customer):
            started_s = container.used_s
            customer.shop(lambda: (container.used_s - started_s) / SERVICE_S[build.language])
            collections = int(customer.get("collections"))
        return finish(node, container, build, collections=collections)
