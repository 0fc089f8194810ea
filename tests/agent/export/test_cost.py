"""Export is paid for where it is used, and only there."""

import os
import subprocess
import sys
import threading
from pathlib import Path

from tests.support.exporting import Bench, config_file, stack
from tests.support.receivers import receiver
from tests.support.waiting import wait_for

LIST_MODULES = """
import sys
from fleetprof_agent.control import daemon
from fleetprof_cli.main import cli
daemon.run = lambda options: daemon._Daemon(options, None)
cli.main(["agent", *sys.argv[1:]], standalone_mode=False)
print(*sys.modules)
"""


def modules(folder, *flags):
    argv = [sys.executable, "-c", LIST_MODULES, f"--state-dir={folder}", *flags]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("KUBERNETES_")}
    run = subprocess.run(argv, capture_output=True, text=True, check=True, env=environment)
    return set(run.stdout.split())


def test_an_agent_imports_only_what_its_destinations_need(tmp_path):
    def of_export(names):
        found = {name.removeprefix("fleetprof_agent.") for name in names}
        return {n for n in found if n.startswith(("export.", "opentelemetry"))}

    assert of_export(modules(tmp_path)) == set()
    pushed = {"name": "a", "protocol": "pyroscope", "endpoint": "http://127.0.0.1:4040"}
    loaded = of_export(modules(tmp_path, f"--export-config={config_file(tmp_path, pushed)}"))
    assert "export.pyroscope" in loaded
    assert all(name.startswith("export.") for name in loaded)


def test_an_agent_with_no_destination_keeps_no_cursors(tmp_path):
    (cursors := tmp_path / "v1/export/otel").mkdir(parents=True)
    modules(tmp_path)
    assert not cursors.exists()


def cpu_ns_by_thread():
    times = {}
    for task in Path("/proc/self/task").iterdir():
        try:
            times[int(task.name)] = int((task / "schedstat").read_text().split()[0])
        except OSError:
            continue
    return times


def test_the_senders_time_is_its_policys_and_grpcs_threads_are_the_nodes():
    with receiver("otlp-grpc") as far, Bench(far.destination()) as bench:
        bench.meter.track_only(["web", "idle"])
        start, before = bench.meter.read(), cpu_ns_by_thread()
        for _ in range(5):
            bench.offer({stack(os.urandom(500_000).hex()): 1})
        wait_for(lambda: len(far.profiles) == 5 and not bench.metric("queue_bytes"), 60)
        spent = {id: ns - before.get(id, 0) for id, ns in cpu_ns_by_thread().items()}
        pythons = {each.native_id: each.name for each in threading.enumerate()}
    sending_ns = max(ns for id, ns in spent.items() if pythons.get(id) == "export-otlp-grpc")
    grpcs_ns = sum(ns for id, ns in spent.items() if id not in pythons)
    web, idle = bench.meter.read("web"), bench.meter.read("idle")

    assert grpcs_ns > 0
    assert web.fixed_ns - idle.fixed_ns >= sending_ns / 2
    assert bench.meter.read().fixed_ns - start.fixed_ns >= sum(spent.values()) - grpcs_ns / 2
