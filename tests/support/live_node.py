"""The real agent on the real kernel, with a scripted operator."""

import contextlib
import json
import subprocess
import urllib.request
from pathlib import Path

from fleetprof.profiles.pprof import read_profile
from tests.support.cli import FLEETPROF
from tests.support.engine import by_pid, counts_of, spec
from tests.support.store import fetch_of
from tests.support.waiting import wait_for


class Node:
    def __init__(self, operator, workloads, folder, under=()):
        self.operator, self.workloads, self.folder, self.under = operator, workloads, folder, under
        self.start()

    def start(self):
        self.launch()
        wait_for(lambda: self.operator.report, 120, "the agent's first report")

    def launch(self):
        self.operator.reports.clear()
        argv = [
            *self.under,
            *("setpriv", "--pdeathsig", "KILL", *FLEETPROF, "agent", "--node-name", "node"),
            *(
                "--operator",
                f"127.0.0.1:{self.operator.port}",
                "--cgroup-root",
                self.workloads.root,
            ),
            *("--state-dir", self.folder / "state", "--metrics-address", "127.0.0.1:0"),
            *("--max-node-tax", "100%"),
        ]
        with open(self.folder / "log", "w") as log:
            self.agent = subprocess.Popen(argv, stderr=log)

    def stop(self, number):
        self.agent.send_signal(number)
        return self.agent.wait()

    def profile(self, name):
        """With an interval that does not end by itself. The reference gets the same ticks."""
        target = [self.workloads.cgroup(name)]
        slow = spec(97, cgroups=target, collection={"interval": "5m"})
        self.operator.assign(**{name: slow, "reference": spec(97, cgroups=target)})
        self.wait_for_states(**{name: "Profiling", "reference": "Profiling"})

    def reference_count(self, pid):
        """Call once the agent has stopped, and so has written everything unasked."""
        paths = (self.folder / "state/v1/profiles/reference").glob("*.stacks")
        return sum(by_pid(counts_of(read_profile(path)))[pid] for path in paths)

    def wait_for_states(self, **states):
        wait_for(lambda: self.operator.states() == states, 120, f"the states {states}")

    def fetch(self, *args, **fields):
        return self.operator.fetch(fetch_of(*args, **fields)).answer()

    def records(self):
        return list(map(json.loads, (self.folder / "log").read_text().split("\n")[:-1]))

    def get(self, path):
        _, port = next(each["metrics_address"] for each in self.records() if "version" in each)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}{path}") as response:
            return response.read().decode()

    def readers(self):
        found = []
        for children in Path(f"/proc/{self.agent.pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                for pid in children.read_text().split():
                    if b"fleetprof_agent.store." in Path(f"/proc/{pid}/cmdline").read_bytes():
                        found.append(int(pid))
        return found
