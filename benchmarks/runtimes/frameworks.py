"""Each framework under load, from its first sample, with a cold cache."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

from benchmarks.bench import Row
from benchmarks.solo import Ground
from fleetprof.api.policy import parse_spec
from fleetprof.profiles.model import Stack
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.engine.loop import Engine
from fleetprof_agent.engine.options import Options
from tools.shops import commands
from tools.shops.builds import USUAL, Build
from tools.shops.load import Customer
from tools.shops.quality import quality_of
from tools.waiting import wait_for

_FRAMEWORKS = {"java": "Jetty", "node": "Express", "ruby": "Sinatra", "php": "Symfony under FPM"}
_HZ, _LOAD_S, _LEAST = 199, 8, 0.99


def run(ground: Ground) -> Iterator[Row]:
    for build in USUAL:
        commands.write_service(build, ground.folder, ground.folder)
        with _sampling(ground) as counts:
            _serve(ground, build)
        quality = quality_of(counts, build.kind)
        is_met = min(quality.complete, quality.named) >= _LEAST
        yield Row(_FRAMEWORKS[build.language], str(quality), f"{_LEAST:.0%} of each", is_met)


@contextlib.contextmanager
def _sampling(ground: Ground) -> Iterator[Counter[Stack]]:
    """The counts are whole once it has ended."""
    counts, is_in_force = Counter[Stack](), threading.Event()
    spec = {"target": {"cgroups": [f"{ground.root}/target"]}, "sampling": {"frequencyHz": _HZ}}
    engine = Engine(
        Options(ground.root, max_node_tax=1.0),
        lambda _policy, interval: counts.update(interval.counts),
        lambda snapshot: is_in_force.set() if snapshot.report.policies else None,
    )
    engine.start([AssignedPolicy("bench", "bench", 1, parse_spec(spec))])
    try:
        wait_for(is_in_force.is_set, 120, "the policy")
        yield counts
    finally:
        engine.stop(60)
        engine.finished.result()


def _serve(ground: Ground, build: Build) -> None:
    folder, output = ground.folder, ground.folder / "output"
    with contextlib.ExitStack() as stack:
        stack.callback(ground.kill, "target")
        log = stack.enter_context(output.open("w"))
        argv = commands.service_command(build, folder)
        stack.enter_context(ground.running(argv, "target", stdout=log, stderr=log))
        customer = wait_for(lambda: Customer.once_ready(output.read_text(), folder, folder), 120)
        stack.callback(customer.close)
        started_s = ground.used_s("target")
        customer.shop(lambda: (ground.used_s("target") - started_s) / _LOAD_S)
